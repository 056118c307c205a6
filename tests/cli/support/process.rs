//! Commands to run, and processes that are running.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use super::{MASK, Value, eventually, names_in, poll};

/// Says that it has started, then runs each line that it is sent, until its input ends.
const OBEY: &str = r#"echo "<started>"; while read -r line; do eval "$line" 2>&1; echo "<done $?>"; done; exit 0"#;

/// Output goes to files, so that no process ever blocks on a test that is busy elsewhere.
pub struct Call {
    pub command: Command,
    stdout: File,
    stderr: File,
}

impl Call {
    pub(super) fn new(mut command: Command) -> Call {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdin(Stdio::piped()).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        Call { command, stdout, stderr }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Call {
        self.command.arg(arg);
        self
    }

    /// Adds arguments, split at blanks.
    pub fn words(self, words: &str) -> Call {
        words.split_whitespace().fold(self, Call::arg)
    }

    pub fn args(self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Call {
        args.into_iter().fold(self, Call::arg)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Call {
        self.command.env(name, value);
        self
    }

    pub fn unset(mut self, name: &str) -> Call {
        self.command.env_remove(name);
        self
    }

    pub fn user(mut self, uid: u32) -> Call {
        self.command.uid(uid).gid(uid);
        self
    }

    /// As a user whom the host's bounds bind, whoever runs the tests.
    pub fn not_root(self) -> Call {
        if nix::unistd::geteuid().is_root() { self.user(super::ALICE) } else { self }
    }

    /// With a job's variables but none of its descriptors, as under Python's subprocess.
    pub fn within(self, job: &mut Job) -> Call {
        self.env("GPULOCK_ID", job.id()).env(MASK, job.var(MASK))
    }

    #[track_caller]
    pub fn spawn(mut self) -> Process {
        let args: Vec<_> = self.command.get_args().filter(|arg| *arg != OBEY).collect();
        let name = format!("{:?} {args:?}", self.command.get_program());
        let child = self.command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Process { pid: child.id() as i32, child, name, stdout: self.stdout, stderr: self.stderr }
    }

    /// Runs it to its end, which must be this status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Process {
        let mut process = self.spawn();
        process.close_input();
        process.exits(code);
        process
    }

    /// The output of a success, without its last line break.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout().trim_end_matches('\n').to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// The complaint of a failure that prints nothing else.
    #[track_caller]
    pub fn fails(self, code: i32) -> String {
        let process = self.exits(code);
        assert_eq!(process.stdout(), "", "{}", process.name);
        assert_ne!(process.stderr(), "", "{} failed without a word", process.name);
        process.stderr()
    }

    /// What a `run` finds in a variable, if it is served at once. Returns once its claim has left the host's usual
    /// lock folder, or the next `run` would be given other GPUs.
    #[track_caller]
    pub fn sees(self, variable: &str) -> String {
        let dir = self.command.get_envs().find(|(name, _)| *name == "GPULOCK_DIR").and_then(|(_, dir)| dir);
        let held = Path::new(dir.expect("it has a lock folder")).join("v1/held");
        let output = self.words("--nonblock -- printenv GPULOCK_ID").arg(variable).ok();
        let (id, value) = output.split_once('\n').unwrap_or((&output, ""));
        eventually("the run's claim goes", || names_in(&held).iter().all(|name| !name.contains(id)));
        value.to_owned()
    }

    /// The GPUs that a `run` gets at once.
    #[track_caller]
    pub fn gets(self) -> String {
        self.sees("GPU_ASSIGNED_ID")
    }

    /// Why a `run` cannot be served now.
    #[track_caller]
    pub fn must_wait(self) -> String {
        self.words("--nonblock -- echo ran").fails(75)
    }

    /// Why a `run` can never be served. It is not told `--nonblock`, so it must see that for itself.
    #[track_caller]
    pub fn refused(self) -> String {
        self.words("-- echo ran").fails(125)
    }

    /// Gives a wrapper such as `gpulock run` an obedient shell for its command.
    #[track_caller]
    pub fn submit(self) -> Job {
        Job(self.words("sh -c").arg(OBEY).spawn())
    }

    /// As `submit`, and returns once the shell runs.
    #[track_caller]
    pub fn start(self) -> Job {
        let mut job = self.submit();
        job.starts();
        job
    }
}

pub struct Process {
    pub pid: i32,
    child: Child,
    name: String,
    stdout: File,
    stderr: File,
}

/// Leaves the offset alone, because the process shares it.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Process {
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    fn describe(&self) -> String {
        format!("{}\nstdout: {}\nstderr: {}", self.name, self.stdout(), self.stderr())
    }

    /// Waits for something that the process must do before it ends.
    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut look: impl FnMut(&Process) -> Option<T>) -> T {
        let found = poll(|| {
            let ended = self.child.try_wait().unwrap().is_some();
            look(self).map(Some).or(ended.then_some(None))
        });
        let Some(found) = found.flatten() else { panic!("never {what}: {}", self.describe()) };
        found
    }

    #[track_caller]
    pub fn says(&mut self, phrase: &str) {
        self.until(&format!("said {phrase:?}"), |process| process.stderr().contains(phrase).then_some(()));
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let Some(status) = poll(|| self.child.try_wait().unwrap()) else { panic!("never ended: {}", self.describe()) };
        assert!(!self.stderr().contains("panicked"), "{}", self.describe());
        status
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32) {
        assert_eq!(self.wait().code(), Some(code), "{}", self.describe());
    }

    #[track_caller]
    pub fn dies_of(&mut self, signal: super::Signal) {
        let status = std::os::unix::process::ExitStatusExt::signal(&self.wait());
        assert_eq!(status, Some(signal as i32), "{}", self.describe());
    }

    #[track_caller]
    pub fn end_with(&mut self, signal: super::Signal) {
        super::signal(self.pid, signal);
        self.dies_of(signal);
    }

    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Ends its input, and expects success.
    #[track_caller]
    pub fn finish(&mut self) {
        self.close_input();
        self.exits(0);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A shell that does as it is told, once its wrapper lets it start.
pub struct Job(Process);

impl Job {
    pub fn has_started(&self) -> bool {
        self.stdout().contains("<started>")
    }

    #[track_caller]
    pub fn starts(&mut self) {
        self.until("started", |process| process.stdout().contains("<started>").then_some(()));
    }

    /// Sends a line, and does not wait.
    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Runs a line that must have this status. Returns its output and errors.
    #[track_caller]
    pub fn expect(&mut self, code: i32, line: &str) -> String {
        self.starts();
        let before = self.stdout().len();
        self.tell(line);
        let (output, status) = self.until(&format!("finished {line:?}"), |process| {
            let stdout = process.stdout();
            let (output, status) = stdout[before..].split_once("<done ")?;
            Some((output.trim_end_matches('\n').to_owned(), status.split_once(">\n")?.0.parse::<i32>().unwrap()))
        });
        assert_eq!(status, code, "{line}\n{output}");
        output
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.expect(0, line)
    }

    #[track_caller]
    pub fn var(&mut self, name: &str) -> String {
        self.ask(&format!("echo \"${{{name}-unset}}\""))
    }

    #[track_caller]
    pub fn id(&mut self) -> String {
        self.var("GPULOCK_ID")
    }

    #[track_caller]
    pub fn gpus(&mut self) -> String {
        self.var("GPU_ASSIGNED_ID")
    }

    #[track_caller]
    pub fn hold(&mut self, request: &str) {
        self.ask(&format!("eval \"$(gpulock hold --pid $$ {request})\""));
    }

    /// Starts a process that inherits the shell's descriptors and outlives it.
    #[track_caller]
    pub fn background(&mut self) -> i32 {
        let pid = self.ask("sleep 600 & echo $!").parse().unwrap();
        eventually("it runs", || super::proc_status(pid, "Name").is_some_and(|name| name == "sleep"));
        pid
    }
}

impl Deref for Job {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.0
    }
}

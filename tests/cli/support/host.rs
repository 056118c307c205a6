//! A temporary folder that stands for a whole host: its driver, lock folder, settings and home.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use super::*;

const GPULOCK: &str = env!("CARGO_BIN_EXE_gpulock");
/// Every process that a test starts carries this, detached keepers included, so none is left behind.
const MARK: &str = "TEST_HOST";

pub struct Host {
    root: tempfile::TempDir,
    machine: Mutex<Machine>,
}

impl Host {
    pub fn new(gpus: usize) -> Host {
        Host::with(vec![Card::default(); gpus])
    }

    pub fn with(cards: Vec<Card>) -> Host {
        let root = tempfile::Builder::new().prefix("gpulock-test.").tempdir().unwrap();
        let host = Host { root, machine: Mutex::default() };
        for folder in ["bin", "lib/contexts"] {
            fs::create_dir_all(host.path(folder)).unwrap();
        }
        symlink(GPULOCK, host.path("bin/gpulock")).unwrap();
        host.write("lib/calls", "");
        host.use_driver("CURRENT");
        host.configure("");
        host.change(|machine| machine.cards = cards);
        host
    }

    /// A host that other users can use. They may not be able to reach the build folder.
    pub fn for_many_users(gpus: usize) -> Host {
        let host = Host::new(gpus);
        fs::remove_file(host.path("bin/gpulock")).unwrap();
        // By another process: a fork on another thread would inherit our descriptor, and exec would fail with ETXTBSY.
        host.call("cp").arg(GPULOCK).arg("bin/gpulock").ok();
        host.sh("mkdir history && chmod -R a+rX . && chmod 1777 . history lib/contexts && chmod 666 lib/calls").ok();
        host
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        chmod(&path, 0o644);
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// The path of a running job's label.
    pub fn label(&self, job: &mut Job) -> PathBuf {
        self.path(&format!("locks/v1/labels/{}.held", job.id()))
    }

    /// Adds a line to a label.
    pub fn forge(&self, label: &str, change: impl FnOnce(&mut Value)) {
        let name = format!("locks/v1/labels/{label}");
        let mut label = serde_json::from_str(self.read(&name).lines().last().unwrap()).unwrap();
        change(&mut label);
        self.write(&name, format!("{}{label}\n", self.read(&name)));
    }

    pub fn configure(&self, settings: &str) {
        self.write("config.toml", format!("history_dir = {:?}\n{settings}\n", self.path("history")));
    }

    /// Installs the stand-in driver, built with one of its switches.
    pub fn use_driver(&self, switch: &str) {
        for name in ["libnvidia-ml.so.1", "libcuda.so.1"] {
            fs::copy(standin::build(standin::DRIVER, switch), self.path("lib").join(name)).unwrap();
        }
    }

    /// Puts the toolkit's stub first on the library path, under the name that it has there.
    pub fn add_cuda_stub(&self) {
        fs::copy(standin::build(standin::DRIVER, "STUB_CUDA"), self.path("lib/libcuda.so")).unwrap();
    }

    pub fn change(&self, change: impl FnOnce(&mut Machine)) {
        let mut machine = self.machine.lock().unwrap();
        change(&mut machine);
        fs::rename(self.write("lib/next", machine.file()), self.path("lib/host")).unwrap();
    }

    /// Makes the driver list a compute process.
    pub fn put_on_gpu(&self, row: usize, pid: i32) {
        self.change(|machine| machine.clients.push((row, pid, 500, COMPUTE)));
    }

    pub fn clear_gpus(&self) {
        self.change(|machine| machine.clients.clear());
    }

    pub fn uuid(&self, row: usize) -> String {
        self.machine.lock().unwrap().uuid(row)
    }

    pub fn lockfile(&self, row: usize) -> PathBuf {
        self.path(&format!("locks/{}.lock", self.uuid(row)))
    }

    pub fn driver_calls(&self) -> u64 {
        self.path("lib/calls").metadata().unwrap().len()
    }

    /// A program and its arguments, split at blanks, in an environment that knows only this host.
    pub fn call(&self, line: &str) -> Call {
        let (program, args) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = Command::new(program);
        command.env_clear().current_dir(&self.root);
        let search = format!("{}:{}:/usr/sbin:/sbin", self.path("bin").display(), std::env::var("PATH").unwrap());
        Call::new(command)
            .words(args)
            .env(MARK, self.root.path())
            .env("HOME", self.root.path())
            .env("PATH", search)
            .env("LD_LIBRARY_PATH", self.path("lib"))
            .env("CUDA_MPS_PIPE_DIRECTORY", self.path("mps"))
            .env("GPULOCK_DIR", self.path("locks"))
            .env("GPULOCK_CONFIG", self.path("config.toml"))
    }

    pub fn gpulock(&self, args: &str) -> Call {
        self.call("gpulock").words(args)
    }

    pub fn run(&self, args: &str) -> Call {
        self.gpulock("run").words(args)
    }

    pub fn sh(&self, script: &str) -> Call {
        self.call("sh -c").arg(script)
    }

    /// A shell with no reservation.
    #[track_caller]
    pub fn shell(&self) -> Job {
        self.call("env").start()
    }

    /// A root shell whose changes to /etc, /run and /var/lib are thrown away. It starts only if every mount worked.
    pub fn private_machine(&self) -> Job {
        let script = "mkdir layers && mount -n -t tmpfs none layers && mkdir layers/etc layers/work \
            && mount -n -t overlay overlay -o lowerdir=/etc,upperdir=$PWD/layers/etc,workdir=$PWD/layers/work /etc \
            && mount -n -t tmpfs -o mode=755 none /run && mount -n -t tmpfs -o mode=755 none /var/lib && exec \"$@\"";
        let call = self.call("unshare --mount --propagation private sh -c").arg(script).arg("sh");
        call.unset("GPULOCK_DIR").unset("GPULOCK_CONFIG").start()
    }

    /// An idle process with this name.
    #[track_caller]
    pub fn process_named(&self, name: &str) -> Process {
        symlink("/bin/sh", self.path("bin").join(name)).unwrap();
        let mut process = self.call(name).arg("-c").arg("echo ready >&2; read line").spawn();
        process.says("ready");
        process
    }

    /// Plain flock(1) on a GPU's lockfile, until it is finished.
    #[track_caller]
    pub fn flock(&self, options: &str, row: usize) -> Job {
        fs::create_dir_all(self.path("locks")).unwrap();
        self.call("flock").words(options).arg(self.lockfile(row)).start()
    }

    /// As flock(1) finds it.
    pub fn is_locked(&self, row: usize) -> bool {
        let flock = self.call("flock --nonblock").arg(self.lockfile(row)).arg("true");
        self.lockfile(row).exists() && !flock.spawn().wait().success()
    }

    /// Proves that a reservation outlasts a limit of 300 ms, by waiting several times as long for its GPU in vain.
    #[track_caller]
    pub fn assert_stays_reserved(&self) {
        self.run("--ignore-busy --timeout 1.2 true").fails(75);
    }

    /// Submits a job, and returns once `status` shows it waiting.
    #[track_caller]
    pub fn enqueue(&self, run: Call) -> Job {
        let mut job = run.submit();
        job.until("joined the queue", |job| {
            assert_eq!(job.stdout(), "", "it started, but had to wait");
            self.queue().contains(&job.pid).then_some(())
        });
        job
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.gpulock("status --json").json()
    }

    /// Each GPU's state, with blanks between.
    #[track_caller]
    pub fn states(&self) -> String {
        serde_json::from_value::<Vec<String>>(column(&self.status()["gpus"], "state")).unwrap().join(" ")
    }

    /// The waiters' pids, in serving order. A parked job has none.
    #[track_caller]
    pub fn queue(&self) -> Vec<i32> {
        let pids: Vec<Option<i32>> = serde_json::from_value(column(&self.status()["queue"], "pid")).unwrap();
        pids.into_iter().flatten().collect()
    }

    /// The row in `status` for this process's reservation, or null.
    #[track_caller]
    pub fn reservation(&self, pid: i32) -> Value {
        let status = self.status();
        status["reservations"].as_array().unwrap().iter().find(|row| row["pid"] == pid).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn keeper(&self, pid: i32) -> i32 {
        self.reservation(pid)["keeper_pid"].as_i64().expect("it has a keeper") as i32
    }

    /// The live processes that were started on this host, however they detached themselves.
    pub fn processes(&self) -> Vec<i32> {
        let mark = format!("{MARK}={}", self.root.path().display());
        let is_marked = |pid: &i32| {
            let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            variables.split(|byte| *byte == 0).any(|variable| variable == mark.as_bytes())
        };
        names_in("/proc").iter().filter_map(|name| name.parse().ok()).filter(is_marked).collect()
    }

    /// The live processes of one name.
    pub fn processes_named(&self, name: &str) -> Vec<i32> {
        self.processes().into_iter().filter(|pid| proc_status(*pid, "Name").as_deref() == Some(name)).collect()
    }

    /// A job's entry in the history, once it has an end.
    #[track_caller]
    pub fn ended(&self, id: &str) -> Value {
        let find = || {
            let entries = self.gpulock("history --json").json()["entries"].as_array()?.clone();
            entries.into_iter().find(|entry| entry["id"] == id && entry["ended"].is_string())
        };
        poll(find).expect("the job never ended in the history")
    }

    /// The first line of the only history file, as it is stored.
    pub fn first_history_line(&self) -> Option<Value> {
        let file = names_in(self.path("history")).pop()?;
        serde_json::from_str(self.read(&format!("history/{file}")).trim_start().lines().next()?).ok()
    }

    /// A command ends a moment before its keeper gives the GPUs back.
    #[track_caller]
    pub fn comes_to_reservations(&self, count: usize) {
        eventually("the ended jobs let go", || self.status()["reservations"].as_array().unwrap().len() == count);
    }

    /// Returns once the oldest reservation lingers.
    #[track_caller]
    pub fn comes_to_linger(&self) {
        eventually("it lingers", || self.status()["reservations"][0]["state"] == "lingering");
    }

    /// Returns once every keeper has done its last work and gone.
    #[track_caller]
    pub fn falls_quiet(&self) {
        eventually("every process ends", || self.processes().is_empty());
    }

    /// What the lock folder has besides its lockfiles.
    pub fn records(&self) -> Vec<String> {
        ["held", "queue", "labels"].iter().flat_map(|part| names_in(self.path("locks/v1").join(part))).collect()
    }
}

impl Call {
    /// Runs it as if on another kernel: see tests/standin/kernel.c.
    pub fn on_kernel(self, switch: &str) -> Call {
        self.env("LD_PRELOAD", standin::build(standin::KERNEL, switch))
    }

    /// Makes the command that follows close what it inherited, as tcsh and ssh do.
    pub fn without_descriptors(self) -> Call {
        self.arg("env").arg(format!("LD_PRELOAD={}", standin::build(standin::KERNEL, "NO_INHERITANCE").display()))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        poll(|| {
            let left = self.processes();
            for pid in &left {
                let _ = try_signal(*pid, SIGKILL);
            }
            left.is_empty().then_some(())
        });
    }
}

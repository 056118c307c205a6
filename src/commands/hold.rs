//! `gpulock hold`: a keeper for a process that already runs.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::cli::{Hold, HoldFormat};
use crate::config::{Config, Flags};
use crate::exit::{self, Stop};
use crate::keeper::{self, Limits};
use crate::ledger::{Job, Kind, Variables};
use crate::reserve::{self, Applicant, environment};
use crate::shell::Shell;
use crate::sys::process::Process;
use crate::sys::procfs;
use crate::sys::signals::{CANCELLING, Catcher};
use crate::text;

pub fn hold(flags: Flags, args: &Hold) -> Result<()> {
    let pid = args.pid;
    let process = Process::open(pid).filter(|process| !process.has_ended());
    let process = process
        .with_context(|| format!("there is no process {pid}\nGive the pid of one that runs; in a shell, $$."))?;
    ensure!(
        kill(Pid::from_raw(pid), None).is_ok(),
        "process {pid} belongs to another user\nGive the pid of one of your own."
    );
    if args.request.wants_no_gpu() {
        // An earlier hold's id stays, for `release`.
        let mut variables = environment::without_gpus(None);
        variables.remove(environment::ID);
        return print(args.format, &variables);
    }

    let config = Config::load(flags)?;
    let name = procfs::stat(pid).map(|stat| stat.name).unwrap_or_default();
    let applicant = Applicant {
        job: Job::new(pid, &name, args.request.note.clone()),
        kind: Kind::Hold,
        process: &process,
        before: environment::present(&config),
        before_waiting: &|| Ok(()),
    };
    let grant = reserve::reserve(&config, &args.request, &applicant)?;
    let (id, variables) = (grant.claim.id, environment::of(&grant, &config, args.request.uuid));
    // From here on the hold outlives us, and one that nobody was told of would be a GPU stuck reserved.
    let signals = Catcher::new(&CANCELLING)?;
    keeper::start(&config, grant, &process, Limits { time: args.request.time_limit, idle: args.idle_limit })?;
    let told =
        signals.caught().map_or_else(|| print(args.format, &variables), |signal| Err(Stop::Signal(signal).into()));
    told.inspect_err(|_| drop(super::release::end(&config, id, false)))
}

fn shell(format: HoldFormat) -> Option<Shell> {
    match format {
        HoldFormat::Sh => Some(Shell::Sh),
        HoldFormat::Csh => Some(Shell::Csh),
        HoldFormat::Fish => Some(Shell::Fish),
        HoldFormat::Json => None,
    }
}

fn print(format: HoldFormat, variables: &Variables) -> Result<()> {
    let set = || variables.iter().filter(|(_, value)| value.is_some()).collect::<std::collections::BTreeMap<_, _>>();
    let lines = shell(format).map_or_else(|| text::json(&set()), |shell| Ok(shell.assign(variables)))?;
    ensure!(
        text::print(&lines)?,
        "nobody read the variables, so nothing is held\nUse: eval \"$(gpulock hold --pid $$)\""
    );
    Ok(())
}

/// `eval` of nothing succeeds, so without these lines a script would carry on unreserved.
pub fn failed(format: HoldFormat, error: anyhow::Error) -> anyhow::Error {
    if let Some(shell) = shell(format) {
        let _ = text::print(&(shell.assign(&environment::after_failure()) + &Shell::fail(exit::status_of(&error))));
    }
    error
}

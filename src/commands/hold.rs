//! `gpulock hold`: a keeper for a process that already runs.

use anyhow::{Context, Result, ensure};

use super::release::{self, EndOptions};
use super::shared::saved_variables::SavedVariables;
use crate::cli::{HoldArgs, HoldFormat};
use crate::config::{Config, Flags};
use crate::exit::{self, Stop};
use crate::gpu::mask;
use crate::keeper;
use crate::ledger::{Id, JobLabel, Kind, Variables};
use crate::reserve::{self, Request, Requester, environment};
use crate::shell::Shell;
use crate::sys::process::{Process, refuses_our_signals};
use crate::sys::procfs;
use crate::sys::signals::{CANCELLING, SignalCatcher};
use crate::text;

pub fn hold(flags: Flags, args: &HoldArgs) -> Result<()> {
    let pid = args.pid;
    let request = Request::from(&args.request);
    let process = Process::open(pid).filter(|process| !process.has_ended());
    let process = process
        .with_context(|| format!("there is no process {pid}\nGive the pid of one that runs; in a shell, $$."))?;
    ensure!(!refuses_our_signals(pid), "process {pid} belongs to another user\nGive the pid of one of your own.");
    let mut saved = SavedVariables::inherited();
    let before_failure = saved.take_failure().unwrap_or_default();
    if request.wants_no_gpu() {
        // An earlier hold's id stays, for `release`.
        let mut variables = environment::without_gpus(None);
        variables.remove(environment::ID);
        return print(args.format, variables, saved);
    }

    let config = Config::load(flags)?;
    let name = procfs::stat(pid).map(|stat| stat.name).unwrap_or_default();
    let mut before = environment::present_values(&config);
    before.extend(before_failure);
    let id = Id::new()?;
    let requester = Requester {
        id,
        job: JobLabel::new(id, pid, &name, request.note.clone()),
        kind: Kind::Hold,
        process: &process,
        mask: before.get(mask::NAME).cloned().flatten().filter(|mask| mask::limits_the_pool(mask)),
        before: before.clone(),
        before_waiting: &|| Ok(()),
        submitted: None,
    };
    let grant = reserve::reserve(&config, &request, &requester)?;
    let variables = environment::for_grant(&grant, &config, request.as_uuids);
    saved.add_hold(id, before);
    // From here on the hold outlives us. If the caller is not told of it, we must end it, or the GPU stays reserved.
    let signals = SignalCatcher::new(&CANCELLING)?;
    keeper::start(&config, grant, &process, args.idle_limit)?;
    let printed = match signals.caught() {
        Some(signal) => Err(Stop::Signal(signal).into()),
        None => print(args.format, variables, saved),
    };
    if printed.is_err() {
        let _ = release::end(&config, id, EndOptions { only_ours: true, force: false });
    }
    printed
}

fn shell(format: HoldFormat) -> Option<Shell> {
    match format {
        HoldFormat::Sh => Some(Shell::Sh),
        HoldFormat::Csh => Some(Shell::Csh),
        HoldFormat::Fish => Some(Shell::Fish),
        HoldFormat::Json => None,
    }
}

fn print(format: HoldFormat, mut variables: Variables, saved: SavedVariables) -> Result<()> {
    let lines = match shell(format) {
        Some(shell) => shell.assign(&variables.into_iter().chain([saved.into_variable()]).collect()),
        None => {
            variables.retain(|_, value| value.is_some());
            text::json(&variables)?
        }
    };
    ensure!(
        text::print(&lines)?,
        "nobody read the variables, so nothing is held\nUse: eval \"$(gpulock hold --pid $$)\""
    );
    Ok(())
}

/// Prints shell lines that hide every GPU and make `eval` fail, and returns the error.
///
/// `eval` of nothing succeeds, so without these lines a script would carry on unreserved.
pub fn print_failure(format: HoldFormat, error: anyhow::Error) -> anyhow::Error {
    if let Some(shell) = shell(format) {
        let mut saved = SavedVariables::inherited();
        let mut variables = environment::after_failure();
        let before = saved.take_failure().unwrap_or_else(|| environment::values_of(variables.keys().cloned()));
        saved.add_failure(before);
        variables.extend([saved.into_variable()]);
        let _ = text::print(&(shell.assign(&variables) + &Shell::fail(exit::status_of(&error))));
    }
    error
}

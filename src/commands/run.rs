//! `gpulock run`: reserve, start a keeper, become the command.

mod pid_1;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::cli::RunArgs;
use crate::config::{Config, Flags};
use crate::exit::{self, Stop};
use crate::gpu::mask;
use crate::keeper;
use crate::ledger::{Id, JobLabel, Kind, Variables};
use crate::reserve::{self, Grant, Request, Requester, Submitted, environment};
use crate::sys::process::Process;
use crate::sys::{self, confine};
use crate::text;

/// With this, the log of a Python job is whole even if the job is killed.
const UNBUFFERED: &str = "PYTHONUNBUFFERED";

pub fn run(flags: Flags, args: &RunArgs) -> Result<u8> {
    if let Some(status) = pid_1::stay_as_pid_1()? {
        return Ok(status);
    }
    launch(flags, args, None)
}

/// Reserves the GPUs and becomes the command. Returns only if the command does not start.
pub fn launch(flags: Flags, args: &RunArgs, submitted: Option<Submitted>) -> Result<u8> {
    let request = Request::from(&args.request);
    let id = match submitted {
        Some(submitted) => submitted.id,
        None => Id::new()?,
    };
    let program = args.command.first().context("no command was given")?;
    let myself = Process::open(std::process::id() as i32).context("cannot watch this process; is /proc mounted?")?;
    if !flags.quiet {
        super::shared::launchers::warn(args);
    }
    if args.confine {
        confine::check_allowed()?;
    }
    let (mut variables, minors) = if request.wants_no_gpu() {
        (without_gpus(flags, id, &request, &myself, submitted)?, Vec::new())
    } else {
        let config = Config::load(flags)?;
        let name = Path::new(program).file_name().unwrap_or(program).to_string_lossy();
        let requester = Requester {
            id,
            job: JobLabel {
                words: Some(args.command.len()),
                ..JobLabel::new(id, myself.pid, &name, request.note.clone())
            },
            kind: Kind::Run,
            process: &myself,
            mask: mask::inherited(),
            before: Variables::new(),
            // A program that is being rebuilt need not be there until the job starts.
            before_waiting: &|| if submitted.is_some_and(|it| it.was_parked) { Ok(()) } else { check_program(program) },
            submitted,
        };
        with_gpus(&config, args, &request, &requester)?
    };
    if args.confine {
        confine::to_minors(&minors)?;
    }
    if let Some(submitted) = submitted {
        if std::env::var_os(UNBUFFERED).is_none() {
            variables.insert(UNBUFFERED.to_owned(), Some("1".to_owned()));
        }
        (submitted.before_start)(variables.get(environment::ASSIGNED).and_then(Option::as_deref).unwrap_or_default())?;
    }
    Err(cannot_run(program, sys::start::exec(&args.command, &variables)))
}

/// Fails if `launch` would refuse at once.
pub fn check(config: &Config, args: &RunArgs) -> Result<()> {
    let request = Request::from(&args.request);
    if args.confine {
        confine::check_allowed()?;
    }
    if !request.wants_no_gpu() {
        reserve::check(config, &request)?;
    }
    check_program(args.command.first().context("no command was given")?)
}

/// Reserves the GPUs and starts their keeper. Returns the command's variables, and its GPUs' minor numbers.
fn with_gpus(
    config: &Config,
    args: &RunArgs,
    request: &Request,
    requester: &Requester,
) -> Result<(Variables, Vec<u32>)> {
    let real_and_confined = args.confine && !config.source.is_simulated();
    if real_and_confined {
        confine::load_cuda_module();
    }
    let grant = reserve::reserve(config, request, requester)?;
    let minors = if real_and_confined { minor_numbers(&grant)? } else { Vec::new() };
    // CUDA renumbers the GPUs that a confined command can open, so they must be named by UUID.
    let variables = environment::for_grant(&grant, config, request.as_uuids || real_and_confined);
    keeper::start(config, grant, requester.process, Some(args.linger))?;
    Ok((variables, minors))
}

fn minor_numbers(grant: &Grant) -> Result<Vec<u32>> {
    let minors: Option<Vec<u32>> = grant.gpus.iter().map(|gpu| gpu.minor).collect();
    minors.context("cannot confine the command: the driver names no device node for this GPU\nLeave out --confine.")
}

/// For `--gpus 0`, which needs a keeper only for a time limit. Returns the command's variables.
fn without_gpus(
    flags: Flags,
    id: Id,
    request: &Request,
    myself: &Process,
    submitted: Option<Submitted>,
) -> Result<Variables> {
    if let Some(limit) = request.time_limit {
        // Such a job needs nothing else from the settings, so it runs even if they are broken.
        let grace = Config::load(flags).map(|config| config.rules).unwrap_or_default().grace;
        keeper::start_without_gpus(id, myself, limit, grace, submitted.map(|submitted| &**submitted.to_supervisor))?;
    }
    Ok(environment::of_run_without_gpus(id))
}

/// Fails as exec would if the program is missing, so that a typo is not found out after hours in the queue.
pub(super) fn check_program(program: &OsStr) -> Result<()> {
    find_program(program).map_err(|errno| cannot_run(program, errno))
}

/// Looks for the program as exec will.
fn find_program(program: &OsStr) -> Result<(), Errno> {
    let places: Vec<PathBuf> = match std::env::var_os("PATH") {
        _ if program.is_empty() => Vec::new(),
        _ if program.as_encoded_bytes().contains(&b'/') => vec![program.into()],
        Some(path) => std::env::split_paths(&path).map(|dir| dir.join(program)).collect(),
        None => return Ok(()),
    };
    if places.iter().any(|place| place.is_file() && access(place, AccessFlags::X_OK).is_ok()) {
        Ok(())
    } else if places.iter().any(|place| place.exists()) {
        Err(Errno::EACCES)
    } else {
        Err(Errno::ENOENT)
    }
}

fn cannot_run(program: &OsStr, errno: Errno) -> anyhow::Error {
    let (status, why) = match errno {
        Errno::ENOENT if find_program(program).is_ok() => (
            exit::NOT_FOUND,
            "its interpreter was not found\nCheck its #! line, and that it was not saved with CRLF line endings."
                .to_owned(),
        ),
        Errno::ENOENT if sys::is_working_folder_deleted() => (
            exit::NOT_FOUND,
            "the folder that it was started in has been deleted\nPut the folder back, and start it again.".to_owned(),
        ),
        Errno::ENOENT => {
            (exit::NOT_FOUND, "not found\nCheck the name and PATH. For a shell line, use: sh -c '...'".to_owned())
        }
        _ => {
            (exit::NOT_EXECUTABLE, format!("{}\nCheck that it is a program, and executable (chmod +x).", errno.desc()))
        }
    };
    Stop::With(status, format!("cannot run {}: {why}", text::quote(program))).into()
}

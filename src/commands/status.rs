//! `gpulock status`.

mod watch;

use anyhow::Result;

use crate::cli::{StatusArgs, StatusFormat};
use crate::config::Config;
use crate::report::{Screen, Snapshot, prometheus, table};
use crate::text;

pub fn status(config: &Config, args: &StatusArgs) -> Result<()> {
    let format = if args.json { StatusFormat::Json } else { args.format };
    let is_watched_table = args.watch && format == StatusFormat::Table;
    if is_watched_table && text::can_redraw(std::io::stdout()) {
        return watch::watch(config, args.mine);
    }
    let mut driver = config.driver();
    let separator = if is_watched_table { "\n" } else { "" };
    loop {
        let mut snapshot = Snapshot::take(config, &mut driver, &mut || Ok(()))?;
        if args.mine {
            snapshot = snapshot.mine_only(config);
        }
        if let Some(warning) = snapshot.warning.as_ref().filter(|_| !config.flags.quiet && !args.watch) {
            text::say(warning);
        }
        let has_reader = text::print(&(render(&snapshot, format)? + separator))?;
        if !has_reader || !args.watch {
            return Ok(());
        }
        std::thread::sleep(watch::PERIOD);
    }
}

fn render(snapshot: &Snapshot, format: StatusFormat) -> Result<String> {
    match format {
        StatusFormat::Table => Ok(table::render(snapshot, Screen::of_stdout())),
        StatusFormat::Json => text::json(snapshot),
        StatusFormat::Prometheus => Ok(prometheus::render(snapshot)),
    }
}

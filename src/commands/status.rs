//! `gpulock status`.

mod watch;

use anyhow::Result;

use crate::cli::{StatusArgs, StatusFormat};
use crate::config::Config;
use crate::report::{Screen, Snapshot, prometheus, table};
use crate::text;

pub fn status(config: &Config, args: &StatusArgs) -> Result<()> {
    let format = if args.json { StatusFormat::Json } else { args.format };
    let render = |snapshot: Snapshot| match (format, &if args.mine { snapshot.mine_only() } else { snapshot }) {
        (StatusFormat::Table, snapshot) => Ok(table::render(snapshot, Screen::of_stdout())),
        (StatusFormat::Json, snapshot) => text::json(snapshot),
        (StatusFormat::Prometheus, snapshot) => Ok(prometheus::render(snapshot)),
    };
    let is_table = format == StatusFormat::Table;
    if args.watch && is_table && text::can_redraw(std::io::stdout()) {
        return watch::watch(config, args.mine);
    }
    let mut driver = config.driver();
    let between = if args.watch && is_table { "\n" } else { "" };
    while text::print(&(render(Snapshot::take(config, &mut driver, &mut || Ok(()))?)? + between))? && args.watch {
        std::thread::sleep(watch::PERIOD);
    }
    Ok(())
}

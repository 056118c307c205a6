//! `gpulock status`.

use anyhow::Result;

use crate::cli::{Status, StatusFormat};
use crate::config::Config;
use crate::gpu::Meanwhile;
use crate::report::{Screen, Snapshot, prometheus, table};
use crate::text;

pub fn status(config: &Config, args: &Status) -> Result<()> {
    let format = if args.json { StatusFormat::Json } else { args.format };
    let render = |snapshot: &Snapshot| match format {
        StatusFormat::Table => Ok(table::render(snapshot, Screen::of_stdout())),
        StatusFormat::Json => text::json(snapshot),
        StatusFormat::Prometheus => Ok(prometheus::render(snapshot)),
    };
    let mut driver = config.driver();
    let mut take = |meanwhile: Meanwhile| Snapshot::take(config, &mut driver, meanwhile);
    if args.watch {
        return super::watch::watch(&mut take, &render, format == StatusFormat::Table);
    }
    text::print(&render(&take(&mut || Ok(()))?)?).map(drop)
}

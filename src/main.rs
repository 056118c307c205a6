//! gpulock launches a program on a reserved GPU. docs/protocol.md explains how.
//!
//! The entry point is `sys::start`: Rust's own would change what the command inherits.
#![cfg_attr(not(test), no_main)]

mod cli;
mod commands;
mod config;
mod exit;
mod gpu;
mod history;
mod keeper;
mod ledger;
mod report;
mod reserve;
mod shell;
#[allow(unsafe_code)]
mod sys;
mod text;
mod units;

fn run() -> u8 {
    commands::dispatch(cli::parse()).unwrap_or_else(exit::report)
}

//! gpulock launches a program on a reserved GPU. docs/protocol.md explains how.
//!
//! The entry point is C's `main`, because Rust's start-up code would change what the command inherits.
#![cfg_attr(not(test), no_main)]

mod batch;
mod booking;
mod cli;
mod commands;
mod config;
mod exit;
mod gpu;
mod guard;
mod history;
mod job;
mod keeper;
mod ledger;
mod plan;
mod record;
mod report;
mod reserve;
mod rules;
mod shell;
#[allow(unsafe_code)]
mod sys;
mod text;
mod units;

#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main(_count: std::ffi::c_int, arguments: sys::start::Arguments) -> std::ffi::c_int {
    sys::start::prepare(arguments);
    commands::dispatch(cli::parse()).unwrap_or_else(exit::report).into()
}

//! The `sandkeep` binary. Imports point one way: `cli` and `api`, then the services, then the
//! `fusefs` and `archive` libraries.

mod api;
mod claim;
mod cli;
mod codegen;
mod daemon;
mod directories;
mod drives;
mod duration;
mod files;
mod gate;
mod logging;
mod memory;
mod metrics;
mod network;
mod open_files;
mod outbound;
mod passed;
mod process;
mod sandbox;
mod signals;
mod start_dir;
mod state_file;
mod sys;
mod terminal;
mod turns;
mod upgrade;
mod user;
mod utf8;
mod variables;

fn main() -> std::process::ExitCode {
    sys::use_builtin_resolver();
    cli::main()
}

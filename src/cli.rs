//! The command line: parses arguments and hands them to one module per command.

mod drive;
mod manual;
mod serve;
mod snapshot;
mod system;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::process::keeper;

/// Snapshots, shared drives, files and processes for AI-agent sandboxes
#[derive(Parser)]
#[command(name = "sandkeep", version, propagate_version = true, defer = true)]
#[command(
    after_help = "With no command, sandkeep serves: `sandkeep -p 8080` is `sandkeep serve -p 8080`."
)]
enum Command {
    #[command(flatten)]
    Snapshot(snapshot::Command),
    /// Serve the Blaxel and sandboxd APIs from inside a sandbox
    Serve(Box<serve::Command>),
    /// Mount shared drives
    #[command(subcommand)]
    Drive(drive::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    ManPages { dir: PathBuf },
    #[command(name = keeper::COMMAND, hide = true)]
    Keep {
        dir: PathBuf,
        open_files: Option<u64>,
    },
}

pub fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("sandkeep: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let arguments = serve::normalize(std::env::args_os().collect());
    // Before the flags, some of which have variables for their defaults.
    if arguments.get(1).is_some_and(|command| command == "serve") {
        crate::variables::load_boot_file()?;
    }
    let command = Command::parse_from(arguments);
    match command {
        Command::Serve(_) | Command::Snapshot(snapshot::Command::Run(_)) => {
            crate::sys::tune_allocator();
            system::prepare()?;
        }
        Command::Snapshot(snapshot::Command::Inspect(_)) => {}
        Command::Snapshot(_) | Command::Drive(_) => system::require_proc()?,
        _ => {}
    }
    match command {
        Command::Snapshot(command) => return command.run(),
        Command::Serve(command) => return command.run(),
        Command::Drive(command) => return command.run(),
        Command::Completions { shell } => manual::print_completions(&Command::command(), shell)?,
        Command::ManPages { dir } => manual::write_pages(Command::command(), &dir)?,
        Command::Keep { dir, open_files } => keeper::main(&dir, open_files)?,
    }
    Ok(ExitCode::SUCCESS)
}

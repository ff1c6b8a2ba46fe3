//! The commands that make, save and restore sandboxes. Each parses its ARCHIVE itself, since clap's
//! errors would quote a presigned URL whole.

mod browse;
mod diff;
mod export;
mod inspect;
mod meter;
mod restore;
mod run;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use crate::sandbox::run::{init, lazy};

const ARCHIVE_HELP: &str = "\
ARCHIVE is a file, - for a pipe, a presigned URL, or s3://BUCKET/KEY with the usual AWS_* variables.
A name that ends in .zst is written compressed.";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command in a sandbox: an overlay on an image, which can be saved and brought back
    #[command(after_help = format!("{ARCHIVE_HELP}\n\n{}", run::EXAMPLES))]
    Run(Box<run::Run>),
    /// List what a root has changed on top of its image
    Diff(diff::Diff),
    /// Save what a root has changed on top of its image
    #[command(after_help = ARCHIVE_HELP)]
    Export(export::Export),
    /// Apply an archive, or a chain of them, to a root that has the same image
    #[command(after_help = ARCHIVE_HELP)]
    Restore(restore::Restore),
    /// Describe, list or verify an archive
    #[command(after_help = ARCHIVE_HELP)]
    Inspect(inspect::Inspect),
    /// Mount an archive read-only, fetching only what is read, until it is unmounted
    #[command(after_help = ARCHIVE_HELP)]
    Browse(browse::Browse),
    #[command(name = init::COMMAND, hide = true)]
    Init(Box<init::Init>),
    #[command(name = lazy::COMMAND, hide = true)]
    LazyLayer,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let logger = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(tracing::Level::WARN)
            .without_time();
        logger.with_target(false).log_internal_errors(false).init();
        let outcome = match self {
            Self::Run(command) => return command.run(),
            Self::Init(command) => return command.run(),
            Self::LazyLayer => lazy::main(),
            Self::Diff(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Restore(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Browse(command) => command.run(),
        };
        // Whoever reads a listing, such as `head`, may leave early.
        let reader_left = |error: &anyhow::Error| {
            error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        };
        match outcome {
            Err(error) if !reader_left(&error) => Err(error),
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}

fn print_json(mut out: impl Write, value: &impl serde::Serialize) -> std::io::Result<()> {
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

fn stdout() -> impl Write {
    std::io::BufWriter::with_capacity(64 * 1024, std::io::stdout().lock())
}

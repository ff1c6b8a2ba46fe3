//! The protocols: thin adapters over the services.

mod access;
mod blaxel;
mod caller;
mod endpoints;
mod error;
mod extract;
mod form;
mod grpc;
mod header_syntax;
mod listing;
mod mcp;
mod metrics;
mod pages;
mod port;
mod process;
mod routing;
mod sandboxd;
mod server;
mod socket;
mod terminal;
mod text;
mod transfer;

pub use access::{Access, AccessOptions};
pub use server::{Server, listen};

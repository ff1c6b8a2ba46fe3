//! Generates the gRPC services, and keeps the binary static however it is built.

use std::env::var;
use std::error::Error;
use std::process::Command;

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    let out = var("OUT_DIR")?;
    generate_services(&out)?;
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|it| it.contains("crt-static"));
    if !is_static {
        link_statically(&out)?;
    }
    if var("HOST") == var("TARGET") && glibc_version() >= vec![2, 36] {
        // Saves every start reading a megabyte of relocations. An older C library would crash.
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    if var("TARGET").is_ok_and(|it| it == "x86_64-unknown-linux-gnu") {
        // Sets rarely run code apart, so that fewer pages are mapped. Only lld needs telling.
        println!("cargo::rustc-link-arg-bins=-Wl,-z,keep-text-section-prefix");
        // Linkers that people choose for speed read no scripts.
        if var("RUSTC_LINKER").is_err() && !var("CARGO_ENCODED_RUSTFLAGS")?.contains("link") {
            set_idle_crates_apart(&out)?;
        }
    }
    Ok(())
}

/// The kernel maps 64 KiB around each function that runs. Without the code of these crates in
/// between, of which an idle daemon runs next to none, that comes to a megabyte less.
fn set_idle_crates_apart(out: &str) -> std::io::Result<()> {
    let crates = "rmcp schemars utoipa sandkeep_fusefs sandkeep_archive reqwest rustls gotatun \
        rtnetlink serde_json serde_core h2";
    // A symbol has the length of each name before it.
    let pattern = |name: &str| format!("*(.text.*_{}{name}*)", name.len());
    let sections = Vec::from_iter(crates.split(' ').map(pattern)).join(" ");
    let script = format!("SECTIONS {{ .text.idle : {{ {sections} }} }} INSERT AFTER .text;");
    std::fs::write(format!("{out}/idle.ld"), script)?;
    println!("cargo::rustc-link-arg-bins=-T{out}/idle.ld");
    Ok(())
}

fn glibc_version() -> Vec<u32> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").output();
    let text = answer.map(|it| it.stdout).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let numbers = text
        .trim()
        .split([' ', '.'])
        .filter_map(|it| it.parse().ok());
    numbers.collect()
}

/// `cargo install --git` ignores `.cargo/config.toml`, and `RUSTFLAGS` overrides it. Rust then asks
/// the linker for shared libraries, so it is given scripts of those names that lead to static ones.
fn link_statically(out: &str) -> std::io::Result<()> {
    let runtime = "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)";
    for (name, script) in [
        ("c", runtime),
        ("gcc_s", runtime),
        ("m", "INPUT(-l:libm.a)"),
    ] {
        std::fs::write(format!("{out}/lib{name}.so"), script)?;
    }
    println!("cargo::rustc-link-arg-bins=-L{out}");
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}

/// From `proto/`, with no need for `protoc`.
fn generate_services(out: &str) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["process/v1/process.proto", "watcher/v1/watcher.proto"];
    let mut descriptors = protox::compile(files, ["proto"])?;
    let generator = tonic_prost_build::configure()
        .build_client(false)
        .btree_map(".");
    generator.compile_fds(descriptors.clone())?;

    // For reflection.
    (descriptors.file.iter_mut()).for_each(|file| file.source_code_info = None);
    let path = format!("{out}/descriptors.bin");
    Ok(std::fs::write(path, descriptors.encode_to_vec())?)
}

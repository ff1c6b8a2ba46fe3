//! The system calls that no library offers safely.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_READ_ONLY, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Gives the calling thread a working directory and a umask of its own.
pub fn unshare_working_directory() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can break Rust's guarantees.
    Ok(unsafe { unshare_unsafe(UnshareFlags::FS) }?)
}

/// Attaches `image` to a read-only loop device. The device frees itself once the returned handle
/// and every mount of it are gone, so nothing is left behind by a crash.
pub fn attach_loop(image: &File) -> io::Result<(File, PathBuf)> {
    let open = |path: &Path| {
        let named = |cause: io::Error| format!("{}: {cause}", path.display());
        File::open(path).map_err(|cause| io::Error::new(cause.kind(), named(cause)))
    };
    let control = open("/dev/loop-control".as_ref())?;
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = image.as_raw_fd().cast_unsigned();
    config.info.lo_flags = LO_FLAGS_READ_ONLY as u32 | LO_FLAGS_AUTOCLEAR as u32;
    // Another process may take the free device first.
    for _ in 0..1000 {
        // SAFETY: this request takes no argument.
        let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE.into()) };
        if number < 0 {
            break;
        }
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = open(&path)?;
        // SAFETY: this request reads one `loop_config`, which outlives the call.
        if unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE.into(), &raw const config) } == 0
        {
            return Ok((device, path));
        }
        if io::Error::last_os_error().kind() != io::ErrorKind::ResourceBusy {
            break;
        }
    }
    Err(io::Error::last_os_error())
}

/// Runs `work` in a mount namespace that ends with it. Handles to what it mounted stay usable.
pub fn in_private_mounts<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let private = || {
        // SAFETY: only unsharing the descriptor table can break Rust's guarantees.
        unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
        mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(private).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Gives the kernel back what the allocator holds unused.
pub fn release_free_memory() {
    // SAFETY: it takes the allocator's locks, and touches only memory that has been freed.
    unsafe { libc::malloc_trim(0) };
}

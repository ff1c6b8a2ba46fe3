"""Mounts drives, by the command and through a daemon."""

import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from harness import SANDKEEP, background, memory_mib, run
from harness.daemon import Daemon
from harness.kernel import KERNEL


@dataclass
class Mount:
    path: Path
    server: subprocess.Popen[Any]

    def peak_memory_mib(self) -> float:
        return memory_mib(self.server.pid)


def drive_mounts() -> list[str]:
    """Where drives are mounted, dead or alive."""
    lines = Path("/proc/self/mounts").read_text().splitlines()
    paths = [line.split()[1] for line in lines if line.split()[2] == "fuse.sandkeep"]
    # An older kernel keeps a dead mount under the one that replaces it.
    return paths if KERNEL >= (6, 5) else list(dict.fromkeys(paths))


@contextmanager
def drive(
    store: object, target: Path, *flags: object, name: str = "data", prefix: Sequence[object] = ()
) -> Iterator[Mount]:
    argv = (*prefix, SANDKEEP, "drive", "mount", name, target, "--store", store, *flags)
    with (
        tempfile.TemporaryFile("a+", dir="/run") as log,
        background(*argv, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout and select.select([server.stdout], [], [], 60)[0], "no answer"
            assert server.stdout.readline().startswith("mounted"), "the server ended"
            yield Mount(target, server)
        finally:
            run("umount", "--lazy", "--no-canonicalize", target, check=False)
            try:
                server.wait(3)
            except subprocess.TimeoutExpired:
                pass  # A failed test may have left a file open.
            log.seek(0)
            print(said := log.read(), end="")
        assert "panicked" not in said


def attach(daemon: Daemon, path: object, **fields: object) -> httpx.Response:
    request = {"driveName": "data", "mountPath": str(path), **fields}
    return daemon.http.post("/drives/mount", json=request)


def servers_of(subpath: str) -> list[int]:
    """The processes that daemons have started to serve this subpath."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if words[:2] == [b"sandkeep", b"drive"] and f"--path={subpath}".encode() in words:
                found.append(int(pid))
    return found


def server_of(subpath: str) -> int:
    (pid,) = servers_of(subpath)
    return pid

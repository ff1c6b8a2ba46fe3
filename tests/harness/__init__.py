"""What every test and benchmark uses. Servers and sandboxes have modules of their own."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

REPO = Path(__file__).resolve().parents[2]
SANDKEEP = os.environ.get("SANDKEEP", "sandkeep")
# Multiplies the longest waits, for an emulated CPU.
PATIENCE = int(os.environ.get("SANDKEEP_PATIENCE", "1"))


def run(*argv: object, check: bool = True, **options: Any) -> subprocess.CompletedProcess[Any]:
    """Runs a program to its end, with its output captured as text."""
    defaults: dict[str, Any] = {"capture_output": True, "timeout": 120 * PATIENCE}
    if options.get("text", True):
        defaults["errors"] = "surrogateescape"
    if "input" not in options:
        defaults["stdin"] = subprocess.DEVNULL
    done = subprocess.run([str(arg) for arg in argv], check=False, **(defaults | options))
    assert not check or done.returncode == 0, f"{argv} exited {done.returncode}: {done.stderr}"
    return done


def sh(script: str, cwd: Path | None = None, **options: Any) -> str:
    return str(run("bash", "-euo", "pipefail", "-c", script, cwd=cwd, **options).stdout)


def sandkeep(*argv: object, **options: Any) -> subprocess.CompletedProcess[Any]:
    return run(SANDKEEP, *argv, **options)


def eventually(probe: Callable[[], T | None], seconds: float = 10) -> T:
    """Returns the first true value of `probe`."""
    deadline = time.monotonic() + seconds * PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.01)
    return value


def memory_mib(pid: object, field: str = "VmHWM") -> float:
    """A size from /proc/PID/status, by default the highest resident one so far."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def background(*argv: object, **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Runs a program for the length of a `with` block."""
    options.setdefault("stdin", subprocess.DEVNULL)
    with subprocess.Popen([str(arg) for arg in argv], **options) as process:
        try:
            yield process
        finally:
            process.kill()
            process.wait(30)


@contextmanager
def mounted(target: Path, *mount_args: object) -> Iterator[Path]:
    target.mkdir(parents=True, exist_ok=True)
    run("mount", *mount_args, target)
    try:
        yield target
    finally:
        run("umount", "--lazy", target, check=False)

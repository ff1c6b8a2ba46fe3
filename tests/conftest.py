import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import mounted
from harness.overlay import Site
from harness.s3 import minio


def pytest_sessionstart():
    if not os.environ.get("SANDKEEP_ISOLATED"):
        pytest.exit("start the tests with tests/run, which isolates them from this machine", 1)
    # A shell starts a background job with this ignored, and every program here would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def fresh_tmpfs():
    with (
        tempfile.TemporaryDirectory(dir="/run") as path,
        mounted(Path(path), "-t", "tmpfs", "-o", "mode=755,nr_inodes=0", "scratch"),
    ):
        yield Path(path)


@pytest.fixture
def scratch():
    """A fresh tmpfs that any user may enter. Whatever is mounted under it goes with it."""
    with fresh_tmpfs() as path:
        yield path


@pytest.fixture
def work(scratch):
    """The daemon's working directory and its sandboxd root."""
    (scratch / "work").mkdir()
    return scratch / "work"


@pytest.fixture
def site(scratch):
    site = Site(scratch)
    with site.stack:
        yield site


@pytest.fixture(scope="session")
def s3():
    with fresh_tmpfs() as home, minio(home) as s3:
        yield s3


def pytest_terminal_summary(terminalreporter):
    """A fault test notes how many faults it injected, as the property "faults"."""
    noted = [pair for it in terminalreporter.stats.get("passed", []) for pair in it.user_properties]
    if count := sum(value for name, value in noted if name == "faults"):
        terminalreporter.write_line(f"{count} injected faults survived")

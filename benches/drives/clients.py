"""The ways to reach a store: sandkeep's two, its peers, and the backing filesystem itself."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from drives.chunks import BUCKET, assign
from harness import background, eventually, run
from harness.daemon import Daemon, ok
from harness.drive import attach, drive, server_of
from harness.seaweed import Cluster

OURS, FLOOR = "sandkeep", "floor"

# Where it is mounted, and the process ids of its servers.
Mount = tuple[Path, list[int]]


@dataclass
class Client:
    name: str
    # Mounts afresh.
    mount: Callable[[], AbstractContextManager[Mount]]
    # Shell commands that come before each job.
    prelude: str = ""


def by_command(store: object, target: Path) -> Client:
    @contextmanager
    def mount() -> Iterator[Mount]:
        with drive(store, target) as it:
            yield it.path, [it.server.pid]

    return Client(OURS, mount)


def by_rest(daemon: Daemon, target: Path) -> Client:
    @contextmanager
    def mount() -> Iterator[Mount]:
        ok(attach(daemon, target))
        yield target, [daemon.process.pid, server_of("/")]
        ok(daemon.http.delete(f"/drives/mount{target}"))

    return Client(OURS, mount)


def mirror(
    name: str, program: Sequence[object], directory: Path, target: Path, prelude: str = ""
) -> Client:
    """A FUSE server that shows one directory at another."""

    @contextmanager
    def mount() -> Iterator[Mount]:
        with background(program[0], directory, target, *program[1:]) as server:
            eventually(lambda: os.path.ismount(target))
            yield target, [server.pid]
            run("umount", target)

    directory.mkdir()
    target.mkdir()
    return Client(name, mount, prelude)


def bindfs(directory: Path, target: Path) -> Client:
    return mirror("bindfs", ["bindfs", "-f"], directory, target)


def bare(directory: Path, target: Path, cluster: Cluster | None = None) -> Client:
    """The server in floor/, with its jobs on the core that it takes, so that none has to wake."""
    flags: list[object] = []
    if cluster:
        flags = [
            cluster.filer_port + 10_000,
            cluster.volume_port,
            BUCKET,
            *assign(cluster, 1 << 30),
        ]
    join = f"taskset -pc {min(os.sched_getaffinity(0))} $$ >/dev/null; "
    return mirror(FLOOR, [os.environ["BARE_FUSE"], *flags], directory, target, join)


def native(directory: Path) -> Client:
    @contextmanager
    def mount() -> Iterator[Mount]:
        yield directory, []

    directory.mkdir()
    return Client("ext4", mount)


def weed_mount(cluster: Cluster, target: Path) -> Client:
    @contextmanager
    def mount() -> Iterator[Mount]:
        with cluster.weed_mount(BUCKET, target, "-writebackCache") as server:
            yield target, [server.pid]

    return Client("weed mount", mount)

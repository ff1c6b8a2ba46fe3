"""Drives beside `weed mount` and `bindfs`, all stored on one ext4 in a loop device."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from drives import clients, inputs, jobs
from drives.clients import FLOOR, OURS, Client
from drives.jobs import READ, READ_LARGE, READY, REMOVE, REREAD, STATUS, UNTAR, WRITE_LARGE, Timings
from harness import mounted, run, seaweed, sh
from harness.daemon import serve
from results import Section

STORES = ["directory", "seaweed"]
# The rounds of each input, by store. With these the suite takes about twenty minutes.
ROUNDS = {
    "directory": {"npm": 5, "large": 5, "rest": 3, "venv": 5, "target": 5, "git": 5, "flat": 3},
    "seaweed": {"npm": 3, "large": 3, "rest": 1, "venv": 3, "target": 3, "git": 5},
}


@dataclass
class Store:
    section: Section
    location: object
    disk: Path
    scratch: Path
    ours: Client
    # For small files, and for large ones.
    peers: tuple[Client, Client]
    bare: Client
    targets: dict[str, float]
    cluster: seaweed.Cluster | None = None
    with_peers: bool = True

    def turns(self, rounds: int, ours: Client, *others: Client) -> Iterator[Client]:
        for client in [ours, *others * self.with_peers] * rounds:
            yield client
            run("sync", "-f", self.disk)

    def show(self, timings: Timings, peer: Client, shown: list[str], suffix: str = "") -> None:
        for job in shown:
            ours, theirs = timings.of(OURS, job), timings.of(peer.name, job)
            floor = timings.of(FLOOR, job)
            if ours and theirs:
                target, or_floor = self.targets.get(job), job == WRITE_LARGE
                self.section.compare(job + suffix, ours, peer.name, theirs, target, floor, or_floor)
            elif ours:
                print(job + suffix, ours, f"floor: {floor}" if floor else "", flush=True)

    def race(self, ours: Client, tree: inputs.Tree, rounds: int) -> Timings:
        timings = Timings()
        for client in self.turns(rounds, ours, self.peers[0], self.bare):
            jobs.small_files(timings, client, tree)
        return timings

    def small(self, name: str, rounds: int) -> Timings:
        tree, peer = inputs.tree(name, self.scratch), self.peers[0]
        timings = self.race(self.ours, tree, rounds)
        more = [REREAD] if name == "npm" else []
        self.show(timings, peer, [UNTAR, STATUS, READ, *more, REMOVE], f": {tree.title}")
        return timings

    def rest(self, rounds: int) -> Timings:
        tree, peer = inputs.tree("venv", self.scratch), self.peers[0]
        with serve("--store", self.location, "--runtime-dir", self.scratch / "runtime") as daemon:
            timings = self.race(clients.by_rest(daemon, self.scratch / "rest"), tree, rounds)
        self.show(timings, peer, [UNTAR], f", mounted by REST: {tree.title}")
        if self.cluster:
            self.show(timings, peer, [READY], ", by REST")
        return timings

    def large(self, rounds: int) -> Timings:
        timings, peer = Timings(), self.peers[1]
        sh("head -c 1G /dev/urandom >large", self.scratch)
        # Whoever writes first also pays for the store's growth, so that round does not count.
        jobs.large_file(Timings(), self.ours, self.scratch / "large", None)
        for client in self.turns(rounds, self.ours, peer):
            # Or one contender may get blocks that the loop device's file has, and the other not.
            run("sync", "-f", self.disk)
            run("fstrim", self.disk)
            jobs.large_file(timings, client, self.scratch / "large", self.cluster)
        (self.scratch / "large").unlink()
        # The start of `bindfs` is only polled for, too coarsely to compare.
        self.show(timings, peer, [WRITE_LARGE, READ_LARGE] + [READY] * bool(self.cluster))
        return timings

    def measure(self, plan: dict[str, int]) -> None:
        special = {"large": self.large, "rest": self.rest}
        done = [
            special[name](rounds) if name in special else self.small(name, rounds)
            for name, rounds in plan.items()
        ]
        peer = self.peers[0].name
        ours, theirs = (max(it.peak_mib(name) for it in done) for name in (OURS, peer))
        self.section.value(
            "peak memory", ours, "MiB", at_most=128, peer=f"{peer}: {theirs:.0f} MiB"
        )


def directory_store(disk: Path, scratch: Path) -> Store:
    return Store(
        Section("Drives in a directory"),
        disk / "store",
        disk,
        scratch,
        clients.by_command(disk / "store", scratch / "ours"),
        (clients.bindfs(disk / "bound", scratch / "bindfs"), clients.native(disk / "native")),
        clients.bare(disk / "bare", scratch / "bare"),
        {UNTAR: 2, READ: 2, REMOVE: 2, WRITE_LARGE: 0.9, READ_LARGE: 0.9},
    )


def seaweed_store(disk: Path, scratch: Path, cluster: seaweed.Cluster, started: float) -> Store:
    # A master stalls some requests for its first 15 s.
    time.sleep(max(0, started + 16 - time.monotonic()))
    ours = clients.by_command(cluster.ready().store, scratch / "ours")
    with ours.mount() as (path, _):
        # The first write waits for the bucket's volumes.
        (path / "first").write_text("x")
    peer = clients.weed_mount(cluster, disk / "weed")
    targets = {UNTAR: 3.0, READ: 2, REMOVE: 2, WRITE_LARGE: 2, READ_LARGE: 2, READY: 5}
    section = Section("Drives in SeaweedFS")
    bare = clients.bare(scratch / "in-memory", scratch / "copying", cluster)
    return Store(section, cluster.store, disk, scratch, ours, (peer, peer), bare, targets, cluster)


@contextmanager
def filesystems() -> Iterator[tuple[Path, Path]]:
    """An ext4 for the stores, and a tmpfs for the inputs and mount points."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        home = Path(name)
        sh("truncate -s 24G image; mkfs.ext4 -q -E lazy_itable_init=0 image", home)
        with (
            mounted(home / "disk", "-o", "loop", home / "image") as disk,
            mounted(home / "scratch", "-t", "tmpfs", "-o", "nr_inodes=0", "scratch") as scratch,
        ):
            yield disk, scratch


def main() -> None:
    known = [*inputs.TREES, "large", "rest"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"stores and inputs: {' '.join(STORES + known)}"
    )
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--alone", action="store_true", help="leave out the peers, for profiling")
    options = parser.parse_args()
    if unknown := set(options.sections) - {*STORES, *known}:
        parser.error(f"there is no section {unknown.pop()}")

    with filesystems() as (disk, scratch), seaweed.cluster(disk / "cluster") as cluster:
        started = time.monotonic()
        for kind in [name for name in STORES if name in options.sections] or STORES:
            if kind == "seaweed":
                store = seaweed_store(disk, scratch, cluster, started)
            else:
                store = directory_store(disk, scratch)
            store.with_peers = not options.alone
            names = [name for name in options.sections if name in known] or list(ROUNDS[kind])
            store.measure({name: options.rounds or ROUNDS[kind].get(name, 1) for name in names})


if __name__ == "__main__":
    main()

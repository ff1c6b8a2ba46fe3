"""The jobs, and what each contender took for them."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from drives import chunks
from drives.clients import FLOOR, OURS, Client, Mount
from drives.inputs import Tree
from harness import run, sh
from harness.seaweed import Cluster
from measure import Sample, sample, script, typical, warm_memory

UNTAR, READ, REREAD, REMOVE = "untar and sync", "read on a fresh mount", "read again", "`rm -r`"
STATUS = "`git status` on a fresh mount"
WRITE_LARGE, READ_LARGE = "write 1 GiB and fsync", "read 1 GiB on a fresh mount"
READY = "mount, until it lists"


class Timings:
    def __init__(self) -> None:
        self.samples: dict[tuple[str, str], list[Sample]] = defaultdict(list)

    def of(self, contender: str, job: str) -> Sample | None:
        taken = self.samples.get((contender, job))
        return typical(taken) if taken else None

    def peak_mib(self, contender: str) -> float:
        own = (taken for (name, _), taken in self.samples.items() if name == contender)
        return max((it.peak_mib or 0 for taken in own for it in taken), default=0)

    def run(self, client: Client, job: str, text: str, mount: Mount) -> None:
        work = script(client.prelude + text, cwd=mount[0])
        self.samples[client.name, job].append(sample(work, mount[1]))

    def floor(self, job: str, bare: Callable[[], object]) -> None:
        self.samples[FLOOR, job].append(sample(bare))

    @contextmanager
    def mounted(self, client: Client) -> Iterator[Mount]:
        start = time.perf_counter()
        with client.mount() as mount:
            os.listdir(mount[0])
            self.samples[client.name, READY].append(Sample((time.perf_counter() - start) * 1000))
            yield mount


def small_files(timings: Timings, client: Client, tree: Tree) -> None:
    read = "find tree -type f -print0 | xargs -0 cat"
    with timings.mounted(client) as mount:
        warm_memory(256 << 20)
        timings.run(client, UNTAR, f"tar -xf {tree.archive}; sync -f .", mount)
    if "tree/.git" in tree.entries and client.name != FLOOR:
        with timings.mounted(client) as mount:
            # The first one records the new inodes in the index.
            assert sh("git -C tree status --porcelain", mount[0]) == ""
        with timings.mounted(client) as mount:
            timings.run(client, STATUS, "git -C tree status", mount)
    with timings.mounted(client) as mount:
        timings.run(client, READ, read, mount)
        timings.run(client, REREAD, f"test $({read} | wc -c) = {sum(tree.sizes)}", mount)
        timings.run(client, REMOVE, "rm -r tree", mount)


def large_file(timings: Timings, client: Client, source: Path, cluster: Cluster | None) -> None:
    with timings.mounted(client) as mount:
        warm_memory()
        timings.run(client, WRITE_LARGE, f"dd if={source} of=large bs=1M conv=fsync", mount)
    with timings.mounted(client) as mount:
        warm_memory()
        timings.run(client, READ_LARGE, "dd if=large of=/dev/null bs=1M", mount)
        run("cmp", source, mount[0] / "large")
        if cluster and client.name == OURS:
            timings.floor(READ_LARGE, chunks.read_large(cluster, "large", source))
            warm_memory()
            timings.floor(WRITE_LARGE, chunks.write_large(cluster, source))
        (mount[0] / "large").unlink()

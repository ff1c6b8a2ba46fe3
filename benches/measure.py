"""Times contenders in turn, so that a drifting machine treats them alike."""

import mmap
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import memory_mib

HUGE_PAGE = 2 << 20
HELD: list[mmap.mmap] = []


@dataclass(frozen=True)
class Sample:
    """What a job cost. CPU and memory are those of its commands and of its servers."""

    ms: float
    cpu_ms: float | None = None
    peak_mib: float | None = None

    def per(self, calls: int) -> "Sample":
        """The cost of one call, for a job that made several."""
        return Sample(self.ms / calls, self.cpu_ms and self.cpu_ms / calls, self.peak_mib)


@dataclass(frozen=True)
class Peak:
    """A job returns this to report the peak memory of what it ran."""

    mib: float


@dataclass(frozen=True)
class Running:
    """A job returns this for a program that it started and leaves running."""

    pid: int


@dataclass
class Contender:
    name: str
    job: Callable[[], object]
    # Runs before each round, off the clock.
    prepare: Callable[[], object] = lambda: None
    # The process ids of the servers that do the job. With any, the client's cost is left out.
    servers: Callable[[], Iterable[int]] = tuple


def command(*argv: object, **options: Any) -> Callable[[], Peak]:
    """A job that runs a program and discards its output."""

    def job() -> Peak:
        with tempfile.NamedTemporaryFile("r", dir="/run") as usage:
            words = ["time", "-o", usage.name, "-f", "%M", *map(str, argv)]
            # With a timeout Python polls for the exit, which blurs short runs. The suite has one.
            quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            done = subprocess.run(words, stderr=subprocess.PIPE, check=False, **(quiet | options))
            assert done.returncode == 0, f"{argv}: {done.stderr}"
            return Peak(int(usage.read()) / 1024)

    return job


def script(text: str, **options: Any) -> Callable[[], Peak]:
    return command("bash", "-euo", "pipefail", "-c", text, **options)


def warm_memory(size: int = 2 << 30) -> None:
    """A VM's host takes back free huge pages, and whoever touches them next pays for that. So this
    touches some memory and frees it, but holds on to one small page of each huge one."""
    HELD.clear()
    HELD.append(memory := mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    for start in range(mmap.PAGESIZE, size, HUGE_PAGE):
        memory.madvise(mmap.MADV_DONTNEED, start, HUGE_PAGE - mmap.PAGESIZE)


def cpu_seconds(servers: Sequence[int]) -> float:
    if not servers:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        return ended.ru_utime + ended.ru_stime
    # The clock that clock_getcpuclockid(3) gives for a process.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in servers)


def children(pid: int) -> list[int]:
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, timeout=30, check=False)
    return [int(child) for child in found.stdout.split()]


def sample(job: Callable[[], object], servers: Sequence[int] = ()) -> Sample:
    """Runs a job once. One that returns a Sample has timed itself."""
    for pid in servers:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    cpu, start = cpu_seconds(servers), time.perf_counter()
    result = job()
    ms, cpu = (time.perf_counter() - start) * 1000, cpu_seconds(servers) - cpu
    if isinstance(result, Sample):
        return result
    if isinstance(result, Running):
        family = [result.pid, *children(result.pid)]
        return Sample(ms, cpu_seconds(family) * 1000, sum(map(memory_mib, family)))
    peak = sum(map(memory_mib, servers)) or (result.mib if isinstance(result, Peak) else None)
    return Sample(ms, cpu * 1000 or None, peak)


def typical(samples: Sequence[Sample]) -> Sample:
    """The median times and the highest memory."""
    cpu = [it.cpu_ms for it in samples if it.cpu_ms]
    return Sample(
        statistics.median(it.ms for it in samples),
        statistics.median(cpu) if cpu else None,
        max((it.peak_mib for it in samples if it.peak_mib), default=None),
    )


def race(*contenders: Contender, rounds: int = 5) -> dict[str, Sample]:
    samples: dict[str, list[Sample]] = {contender.name: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            contender.prepare()
            samples[contender.name].append(sample(contender.job, list(contender.servers())))
    return {name: typical(taken) for name, taken in samples.items()}

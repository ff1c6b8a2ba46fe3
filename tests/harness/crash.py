"""Sends SIGKILL at a chosen system call, so that the narrowest windows are hit too."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import background, eventually

# Calls that change nothing outside the process, or that only its start makes.
DULL = """
    access arch_prctl brk clock_nanosleep epoll_ctl epoll_wait execve exit exit_group fcntl futex getcwd
    getegid geteuid getpid getrandom gettid madvise mmap mprotect mremap munmap poll ppoll prctl
    prlimit64 readlink restart_syscall rseq rt_sigaction rt_sigprocmask sched_getaffinity sched_yield
    set_robust_list set_tid_address sigaltstack umask
""".split()


def recording(trace: Path) -> list[str]:
    """To put before a command, for `killings` to read."""
    return ["strace", "-fqq", "-e", f"trace=!?{',?'.join(DULL)}", "-o", str(trace)]


def killings(trace: Path, seed: object, count: int) -> list[list[str]]:
    """What to put before the same command, to kill it or a child at `count` of its calls.

    The kinds of call take turns, since a rare one such as a rename matters more than a read."""
    made = Counter(re.findall(r"^(\d+) +(\w+)\(", trace.read_text(errors="replace"), re.MULTILINE))
    most: dict[str, int] = defaultdict(int)
    for (_, call), times in made.items():
        most[call] = max(most[call], times)
    chance = random.Random(str(seed))
    calls = chance.sample(sorted(most), len(most))
    return [
        ["strace", "-fqq", "-o", "/dev/null", "-e", f"trace={call}", "-e"]
        + [f"inject={call}:signal=KILL:when={chance.randint(1, max(1, most[call] * 2 // 3))}"]
        for call in (calls * count)[:count]
    ]


def dawdling(call: str, span: str = "200ms") -> list[str]:
    """The same, to hold up each such call and so widen the window around it."""
    delay = f"inject={call}:delay_enter={span}"
    return ["strace", "-fqq", "-o", "/dev/null", "-e", f"trace={call}", "-e", delay]


@contextmanager
def attached(strace: Sequence[str], pid: int) -> Iterator[None]:
    """Applies one of those to a running process, but not to the programs that it starts."""

    def is_traced() -> bool:
        threads = Path(f"/proc/{pid}/task").glob("*/status")
        return all("TracerPid:\t0\n" not in thread.read_text() for thread in threads)

    with background(*strace, "-b", "execve", "-p", pid) as tracer:
        eventually(lambda: tracer.poll() is not None or is_traced())
        yield

"""Times snapshots beside rsync, GNU tar, curl and zstd."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness.overlay import Site
from harness.s3 import minio
from measure import warm_memory
from results import HEADER
from snapshots import local, remote
from snapshots.setting import Setting, image
from snapshots.slow_link import slow_link
from workloads import DEPS, SCRIPTS

SECTIONS: dict[str, Callable[[Setting], None]] = {
    "diff": local.diff,
    **{workload: partial(local.files, workload=workload) for workload in SCRIPTS},
    "cold": local.cold,
    "minio": partial(remote.transfers, is_far=False),
    "slow": partial(remote.transfers, is_far=True),
    "lazy-big": remote.lazy_big,
    "checkpoints": remote.checkpoints,
}
SLOWEST = ("deps-x10", "cold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, help="5 by default, or 1 for the slowest")
    arguments = parser.parse_args()
    print(HEADER)
    for section in arguments.sections or SECTIONS:
        # A new MinIO each time, since it is slow to free the memory of what it has replaced.
        with tempfile.TemporaryDirectory(dir="/run") as base, ExitStack() as stack:
            site = Site(Path(base), stack)
            s3 = stack.enter_context(minio(site.tmpfs("size=100%")))
            far = s3.through(stack.enter_context(slow_link(s3.port)))
            rounds = arguments.rounds or (1 if section in SLOWEST else 5)
            setting = Setting(site, image("large", DEPS, DEPS), s3, far, rounds)
            stack.enter_context(setting.leftovers)
            warm_memory(4 << 30)
            SECTIONS[section](setting)


if __name__ == "__main__":
    main()

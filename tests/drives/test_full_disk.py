"""The disk under a store fills up at a seeded point. Writes fail, and work again once it has room."""

import errno
import os
import random
from contextlib import contextmanager

import pytest

from harness import mounted, sh
from harness.drive import drive
from harness.ledger import Ledger

ROUNDS = range(int(os.environ.get("SEEDS", "2")))


@contextmanager
def nearly_full(disk, seed):
    space = os.statvfs(disk)
    room = random.Random(seed).randrange(2 << 20)
    sh(f"fallocate -l {space.f_bavail * space.f_frsize - room} ballast", disk)
    try:
        yield
    finally:
        (disk / "ballast").unlink()


def fill(root, disk, seed):
    (root / str(seed)).mkdir()
    ledger = Ledger(seed)
    with nearly_full(disk, seed):
        ledger.run(root / str(seed), lambda: ledger.steps > 500)
    assert ledger.error and ledger.error.errno == errno.ENOSPC
    return ledger


@pytest.mark.parametrize("flags", [(), ("--no-passthrough",)], ids=["passthrough", "copying"])
def test_under_a_directory(scratch, flags, count_faults):
    sh("truncate -s 64M image; mkfs.ext4 -q -m0 image", scratch)
    with (
        mounted(scratch / "disk", "-o", "loop", scratch / "image") as disk,
        drive(disk / "store", scratch / "m", *flags) as mount,
    ):
        for seed in [*ROUNDS, -1, -2]:
            ledger = fill(mount.path, disk, seed)
            ledger.check(mount.path / str(seed))
            ledger.check(disk / f"store/data/{seed}")
    count_faults(len(ROUNDS) + 2)


def test_under_seaweedfs(clusters, scratch, count_faults):
    cluster, ledgers = clusters.cramped.ready(), {}
    with drive(cluster.store, scratch / "m") as mount:
        (mount.path / "first").write_text("makes the bucket's volumes")
        for seed in ROUNDS:
            ledgers[seed] = fill(mount.path, cluster.home, seed)
            ledgers[seed].check(mount.path / str(seed))
            # Its database may refuse all writes once one has failed.
            cluster.kill_filer()
            cluster.start_filer()
            cluster.ready()
        (mount.path / "last").write_text("fits")
    with drive(cluster.store, scratch / "m") as mount:
        assert (mount.path / "last").read_text() == "fits"
        for seed, ledger in ledgers.items():
            ledger.check(mount.path / str(seed))
    count_faults(len(ROUNDS))

"""`kill -9` at seeded points. Nothing acknowledged is lost, and no mount or process is left."""

import errno
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from harness import eventually, mounted
from harness.daemon import ok, refused
from harness.drive import attach, drive_mounts, server_of, servers_of
from harness.ledger import Ledger

ROUNDS = range(4 * int(os.environ.get("SEEDS", "2")))
DEAD = (errno.ENOTCONN, errno.ECONNABORTED)

pytestmark = pytest.mark.usefixtures("unmount_leftovers")


@contextmanager
def meanwhile(work):
    """Runs `work(until)` in a thread for the length of a `with` block."""
    ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work, ended.is_set)
        try:
            yield
        finally:
            ended.set()
        worker.result(60)


@contextmanager
def writing(directory, seed):
    """Enters the block at a seeded point of the writes."""
    ledger, chance = Ledger(seed), random.Random(seed)
    with meanwhile(lambda until: ledger.run(directory, until)):
        steps = chance.randrange(1, 12)
        eventually(lambda: ledger.steps >= steps or ledger.error, 60)
        time.sleep(chance.uniform(0, 0.01))
        yield ledger


def directories(share):
    """One for each round, since a killed mount's leases hold up those that it was changing."""
    root = share.mount()
    for seed in ROUNDS:
        (root / str(seed)).mkdir()
    return root


def is_served(path):
    with suppress(OSError):
        return bool(os.statvfs(path))


def kill_all(subpath):
    for pid in servers_of(subpath):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def assert_nothing_is_left(daemon, share, path):
    ok(daemon.http.delete(f"/drives/mount{path}"))
    eventually(lambda: not servers_of(share.subpath))
    assert str(path) not in drive_mounts() and daemon.get("/drives/mount") == {"mounts": []}
    assert os.listdir(path) == [], "these were written beneath the mount"


def test_a_killed_server_loses_nothing_that_it_acknowledged(share, count_faults):
    witness, path = directories(share), share.scratch / "m"
    with share.daemon() as daemon:
        ok(attach(daemon, path, drivePath=share.subpath))
        for seed in ROUNDS:
            server = server_of(share.subpath)
            with writing(path / str(seed), seed) as ledger:
                assert not ledger.error
                os.kill(server, signal.SIGKILL)
            assert not ledger.error or ledger.error.errno in DEAD
            eventually(lambda: server not in servers_of(share.subpath) and is_served(path))  # noqa: B023
            ledger.check(witness / str(seed))
            ledger.check(path / str(seed))
        assert_nothing_is_left(daemon, share, path)
    count_faults(len(ROUNDS))


def test_a_write_with_o_sync_survives_the_server(share, count_faults):
    doomed = share.serve()
    file = os.open(doomed.path / "f", os.O_WRONLY | os.O_CREAT | os.O_SYNC)
    os.write(file, b"safe")
    doomed.server.kill()
    with suppress(OSError):
        os.close(file)
    assert (share.mount() / "f").read_text() == "safe"
    count_faults()


def test_writes_go_on_when_the_daemon_is_killed(share, count_faults):
    witness, path = directories(share), share.scratch / "m"
    for seed in ROUNDS[::2]:
        with share.daemon() as daemon:
            ok(attach(daemon, path, drivePath=share.subpath))
            with writing(path / str(seed), seed) as ledger:
                daemon.crash()
                steps = ledger.steps + 3
                eventually(lambda: ledger.steps > steps or ledger.error, 60)  # noqa: B023
        assert not ledger.error
        ledger.check(witness / str(seed))
    with share.daemon() as daemon:
        assert_nothing_is_left(daemon, share, path)
    count_faults(len(ROUNDS[::2]))


def test_nothing_lands_beneath_a_mount_while_its_servers_keep_dying(local, count_faults):
    path, chance, written, killed = local.scratch / "m", random.Random(1), [], set()

    def write(until):
        while not until():
            with suppress(OSError):
                (path / str(len(written))).write_text("x")
                written.append(str(len(written)))

    with local.daemon() as daemon:
        ok(attach(daemon, path, drivePath=local.subpath))
        with meanwhile(write):
            for _ in ROUNDS:
                # Its successor is killed as it starts, before or after it has mounted.
                for pause in (0.12, chance.uniform(0, 0.004)):
                    deadline = time.monotonic() + 30
                    while not (started := set(servers_of(local.subpath)) - killed):
                        assert time.monotonic() < deadline
                    time.sleep(pause)
                    kill_all(local.subpath)
                    killed |= started
                eventually(lambda: not killed & set(servers_of(local.subpath)) and is_served(path))  # noqa: B023
        assert set(written) <= set(os.listdir(path))
        assert_nothing_is_left(daemon, local, path)
    count_faults(len(killed))


@pytest.mark.parametrize("call", ["mount", "unmount", "replace"])
def test_a_daemon_killed_while_it_changes_mounts_leaves_none_unknown(local, call, count_faults):
    path, chance = local.scratch / "m", random.Random(call)

    def is_settled(daemon):
        listed = [mount["mountPath"] for mount in daemon.get("/drives/mount")["mounts"]]
        agree = listed == drive_mounts() and len(listed) == len(servers_of(local.subpath))
        return agree and all(map(is_served, listed)) and (listed,)

    must_stay = False
    for seed in [*ROUNDS, None]:
        with local.daemon() as daemon:
            (listed,) = eventually(lambda: is_settled(daemon))
            assert listed or not must_stay
            if listed:
                assert_nothing_is_left(daemon, local, path)
            start = time.monotonic()
            ok(attach(daemon, path, drivePath=local.subpath))
            span = time.monotonic() - start
            if seed is None or call == "mount":
                assert_nothing_is_left(daemon, local, path)
            if seed is None:
                break
            if call == "replace":
                time.sleep(0.1)  # A younger server is not replaced at once.
                kill_all(local.subpath)
            killer = threading.Timer(chance.uniform(0, span), daemon.crash)
            killer.start()
            must_stay = call == "replace"
            with suppress(httpx.TransportError):
                if call == "mount":
                    must_stay = bool(ok(attach(daemon, path, drivePath=local.subpath)))
                elif call == "unmount":
                    ok(daemon.http.delete(f"/drives/mount{path}"))
            killer.join()
    count_faults(len(ROUNDS))


def test_a_dead_mount_stays_while_its_replacement_fails(local, count_faults):
    path, away = local.scratch / "m", local.scratch / "away"
    with local.daemon() as daemon:
        ok(attach(daemon, path, drivePath=local.subpath))
        (path / "f").write_text("kept")
        local.store.rename(away)
        local.store.touch()
        kill_all(local.subpath)
        eventually(lambda: daemon.log.count("cannot replace the dead mount") >= 2)
        refused(attach(daemon, path, drivePath=local.subpath), 500, "cannot open the store")
        with pytest.raises(OSError) as failure:
            (path / "lost").touch()
        assert failure.value.errno == errno.ENOTCONN and drive_mounts() == [str(path)]
        assert len(daemon.get("/drives/mount")["mounts"]) == 1

        (local.scratch / "back").symlink_to(away)
        (local.scratch / "back").rename(local.store)
        eventually(lambda: is_served(path), 40)
        assert (path / "f").read_text() == "kept"
        assert_nothing_is_left(daemon, local, path)
    count_faults()


def test_a_full_runtime_directory_refuses_a_mount_and_leaves_nothing(local, count_faults):
    path = local.scratch / "m"
    records = local.scratch / "runtime/drives"
    records.parent.mkdir(mode=0o700)
    with mounted(records, "-t", "tmpfs", "-o", "size=16k", "small"), local.daemon() as daemon:
        # With no room at all, and with room for the first record only.
        for ballast in (16, 12):
            (records / "ballast").write_bytes(bytes(ballast << 10))
            refused(attach(daemon, path, drivePath=local.subpath), 500, "No space left")
            assert not drive_mounts() and not servers_of(local.subpath)
            assert os.listdir(records) == ["ballast"]
    count_faults(2)

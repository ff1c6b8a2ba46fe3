"""Outages end in a retry or an error, never in a hang or wrong bytes."""

import errno
import fcntl
import os
import re
import shutil
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from harness import background, eventually, run, seaweed, sh
from harness.drive import drive
from harness.ledger import Ledger
from harness.seaweed_link import MISHAPS


def test_changes_made_during_a_cut_appear_after_it(remote, count_faults):
    host = remote.host()
    a, b = remote.mount(host=remote.host()), remote.mount(host=host)
    (a / "old").write_text("before")
    assert sh("ls; cat old", b) == "old\nbefore"
    with ThreadPoolExecutor(1) as pool:
        with host.cut():
            sh("touch new; printf after! >old", a)
            waiting = pool.submit((b / "old").read_text)
            sh("sleep 0.5")
            assert not waiting.done()
        assert waiting.result(30) == "after!"
    assert sorted(os.listdir(b)) == ["new", "old"]
    count_faults()


def test_a_long_cut_ends_in_errors_and_frees_the_hosts_locks(remote, count_faults):
    host = remote.host()
    a, b = remote.mount(), remote.mount(host=host)
    sh("printf old | tee locked >written", a)
    with open(b / "locked", "r+b", buffering=0) as locked, ThreadPoolExecutor(2) as pool:
        fcntl.flock(locked, fcntl.LOCK_EX)
        written = os.open(b / "written", os.O_WRONLY)
        with host.cut():
            os.write(written, b"new")
            calls = [pool.submit(os.close, written), pool.submit(os.mkdir, b / "d")]
            # A child that inherited the descriptor would flush it too.
            eventually(lambda: not os.path.lexists(f"/proc/self/fd/{written}"))
            run("flock", "--timeout", 40, a / "locked", "sh", "-c", f"printf taken >{a}/locked")
            assert [call.exception(40).errno for call in calls] == [errno.EIO] * 2
        # It must not write under a lock that it has lost.
        os.pwrite(locked.fileno(), b"stale", 0)
        for finish in (lambda: os.fsync(locked.fileno()), locked.close):
            with pytest.raises(OSError):
                finish()
    assert (
        sh("ls; cat locked written", a)
        == sh("ls; cat locked written", b)
        == "locked\nwritten\ntakenold"
    )
    count_faults()


def test_a_filer_restart_loses_no_write_and_no_lock(remote, count_faults):
    a, b = remote.mount(), remote.mount()
    with open(a / "lock", "w") as lock, ThreadPoolExecutor(2) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        script = "for i in $(seq 60); do echo $0$i >>log; echo $i >$0$i; done"
        writers = [
            pool.submit(run, "sh", "-ec", script, name, cwd=root)
            for name, root in (("a", a), ("b", b))
        ]
        eventually((a / "a5").exists, 60)
        remote.cluster.kill_filer()
        remote.cluster.start_filer()
        for writer in writers:
            writer.result(60)
        assert run("flock", "-n", b / "lock", "true", check=False).returncode == 1
    fresh, names = remote.mount(), [f"{side}{number}" for side in "ab" for number in range(1, 61)]
    assert sorted((fresh / "log").read_text().split()) == sorted(names)
    assert all((fresh / name).read_text() == f"{name[1:]}\n" for name in names)
    count_faults()


@pytest.mark.parametrize("size", ["1k", "20M"])
def test_refused_bytes_fail_the_write_and_show_nowhere(remote, size, count_faults):
    host = remote.host()
    a, b = remote.mount(host=host), remote.mount(host=remote.host())
    (a / "f").write_text("accepted")
    host.fault("refuse-uploads")
    for name in ("f", "new"):
        done = run(
            "dd",
            "if=/dev/urandom",
            f"of={a / name}",
            f"bs={size}",
            "count=1",
            "conv=fsync,notrunc",
            check=False,
        )
        assert done.returncode == 1 and "No space left" in done.stderr
    with pytest.raises(OSError), open(a / "f", "r+b") as file:
        file.write(b"only close reports this")
    host.fault("none")
    for root in (a, b):
        eventually((root / "new").exists)
        assert sh("cat f new", root) == "accepted"
    count_faults()


@pytest.mark.parametrize(
    ("action", "outcome"),
    [
        ("printf +more >>f", "f:data+more"),
        ("set -C; printf x >new", "f:data new:x"),
        ("mkdir new; printf x >new/x", "f:data new/x:x"),
        ("ln f g; rm f; test $(stat -c %h g) = 1", "g:data"),
    ],
)
def test_a_change_whose_answer_is_lost_happens_once(remote, action, outcome, count_faults):
    host = remote.host()
    root = remote.mount(host=host)
    (root / "f").write_text("data")
    # Only a request that stores an entry has this in it.
    host.fault("lose-answer", "Sandkeep-Times")
    sh(action, root)
    assert host.fault("none") == "none", "the fault never struck"
    assert sh("grep -r '' | sort | xargs", remote.mount()).strip() == outcome
    count_faults()


def test_a_new_file_is_committed_although_the_answer_to_its_announcement_was_lost(
    remote, count_faults
):
    host = remote.host()
    root, witness = remote.mount(host=host), remote.mount()
    host.fault("lose-answer", "Sandkeep-Times")
    with open(root / "f", "w") as file:
        eventually((witness / "f").exists)
        file.write("data")
    assert host.fault("none") == "none", "the fault never struck"
    assert (witness / "f").read_text() == "data"
    count_faults()


def test_a_filer_without_the_stream_of_mutations_is_asked_for_it_once(remote):
    host = remote.host()
    host.fault("old-filer")
    root = remote.mount(host=host)
    sh("mkdir -p d/gone; echo kept >d/f; touch d/gone/f; ! rmdir d/gone && rm -r d/gone", root)
    assert sh("find d; cat d/f", remote.mount()) == "d\nd/f\nkept\n"
    assert host.mishaps() == {"old-filer": 1}


def test_removing_files_under_a_slow_reader_hangs_nothing(remote):
    host = remote.host()
    a, b = remote.mount(host=remote.host()), remote.mount(host=host)
    (a / "d").mkdir()
    files = {str(number): os.urandom(1_500_000) for number in range(12)}
    for name, data in files.items():
        (a / "d" / name).write_bytes(data)

    def read(name):
        try:
            assert (b / "d" / name).read_bytes() == files[name]
        except OSError as error:
            assert error.errno in (errno.ENOENT, errno.ESTALE)

    host.fault("delay", 0.05)
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read, name) for name in files]
        readers[0].result(30)
        shutil.rmtree(a / "d")
        for reader in readers:
            reader.result(30)
    assert os.listdir(b) == []
    run("umount", b, timeout=30)


@pytest.mark.parametrize(
    ("request_with", "action", "outcome"),
    # As protobuf: the name `f`, and the start of what follows it in that request.
    [("\x12\x01f\x1a", "mv f g", ["g"]), ("\x12\x01f\x20\x01", "rm f", [])],
    ids=["rename", "unlink"],
)
def test_a_removal_whose_answer_is_lost_succeeds(
    remote, request_with, action, outcome, count_faults
):
    (remote.mount() / "f").write_text("data")
    host = remote.host()
    root = remote.mount(host=host)
    host.fault("lose-answer", request_with)
    sh(action, root)
    assert host.fault("none") == "none", "the fault never struck"
    assert os.listdir(root) == os.listdir(remote.mount()) == outcome
    count_faults()


def test_fsync_keeps_failing_until_the_volume_has_been_synced(remote, count_faults):
    host = remote.host()
    path = remote.mount(host=host) / "f"
    path.write_text("closed without a sync")
    host.fault("refuse-uploads")
    with open(path) as file:
        for _ in range(2):
            with pytest.raises(OSError):
                os.fsync(file.fileno())
        host.fault("none")
        os.fsync(file.fileno())
    count_faults()


def test_a_volume_that_cannot_be_synced_fails_no_other_file(remote):
    host = remote.host()
    mount = remote.mount(host=host)
    (mount / "earlier").write_text("closed without a sync")
    host.fault("refuse-uploads")
    sh("dd of=empty conv=fsync </dev/null", mount)
    host.fault("none")


def test_many_locks_are_kept_from_afar(remote):
    host = remote.host()
    near, far = remote.mount(), remote.mount(host=host)
    with ExitStack() as stack:
        for number in range(300):
            fcntl.flock(stack.enter_context(open(far / str(number), "w")), fcntl.LOCK_EX)
        host.fault("delay", 0.04)
        # Longer than a lock lasts unless it is renewed.
        time.sleep(22)
        for number in range(0, 300, 10):
            with open(near / str(number)) as file, pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        host.fault("none")


def test_fsync_reaches_the_disk_also_for_what_was_closed_earlier(remote):
    path, trace = remote.mount() / "f", remote.scratch / "trace"
    path.write_text("closed without a sync")
    watch = (
        "strace",
        "-fy",
        "-e",
        "trace=fsync,fdatasync",
        "-o",
        trace,
        "-p",
        remote.cluster.server.pid,
    )
    with background(*watch, stderr=subprocess.PIPE) as tracer, open(path) as file:
        assert b"attached" in tracer.stderr.readline()
        os.fsync(file.fileno())
        eventually(lambda: re.search(r"sync\(\d+<\S*drv-data_\d+\.dat>", trace.read_text()))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
def test_stalls_resets_and_garbage_change_no_result(remote, seed, count_faults):
    """Writes through one faulty link, and reads through another."""
    hosts, ledger = (remote.host(), remote.host()), Ledger(seed, sizes=(1, 900, 70_000, 300_000))
    writer, reader = (remote.mount(host=host) for host in hosts)
    for host in hosts:
        host.fault("chaos", seed)
    struck = Counter()
    while struck.total() < 60 or set(struck) != {*MISHAPS[0], *MISHAPS[1]}:
        goal = ledger.steps + 8
        ledger.run(writer, lambda: ledger.steps == goal)  # noqa: B023
        assert not ledger.error
        ledger.check(reader)
        struck = hosts[0].mishaps() + hosts[1].mishaps()
    ledger.check(remote.mount())
    count_faults(struck.total())


def test_calls_that_get_no_answer_are_made_again_and_do_no_harm_later(remote, count_faults):
    """Side by side, as each waits out a time limit."""
    cases = {
        "commit": ("withhold", "Sandkeep-Times"),
        "upload": ("withhold", "PUT /"),
        "lease": ("lose-answer", "sandkeep:"),
    }
    hosts = {name: remote.host() for name in cases}
    for name in cases:
        (remote.mount(below=f"/{name}") / "f").write_text("old")
    roots = {name: remote.mount(below=f"/{name}", host=hosts[name]) for name in cases}

    def write(name):
        hosts[name].fault(*cases[name])
        sh("printf +1 >>f; printf +2 >>f", roots[name], timeout=60)
        assert hosts[name].fault("none") == "none", "the fault never struck"

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(write, cases))
    assert sh("sleep 0.3; cat */f", remote.mount()) == "old+1+2" * len(cases)
    count_faults(len(cases))


def test_a_sync_follows_a_volume_to_its_new_address(scratch):
    with (
        seaweed.cluster(scratch / "cluster") as cluster,
        drive(cluster.ready().store, scratch / "m") as mount,
    ):
        (mount.path / "closed").write_text("not synced")
        cluster.move_volume_server()
        url = f"{cluster.filer_url}/buckets/drv-data/closed"
        eventually(lambda: httpx.get(url, trust_env=False, timeout=60).is_success, 60)
        sh("echo kept | dd of=synced conv=fsync", mount.path)
        assert (mount.path / "synced").read_text() == "kept\n"


def test_a_tree_of_many_directories_is_renamed_from_afar(remote):
    host = remote.host()
    near, far = remote.mount(), remote.mount(host=host)
    sh("mkdir -p old/{1..600}; echo deep >old/300/file", near)
    host.fault("delay", 0.01)
    (far / "old").rename(far / "new")
    assert os.listdir(near) == ["new"] and len(os.listdir(near / "new")) == 600
    assert (near / "new/300/file").read_text() == "deep\n"

"""`kill -9` at seeded system calls of every snapshot job. What is left is whole, or can be made so."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from harness import SANDKEEP, eventually, run, sandkeep
from harness.crash import attached, dawdling, killings, recording
from harness.daemon import ok
from harness.s3 import BUCKET
from harness.trees import assert_same, read_tree
from snapshots.archive_api import export, is_writable, running_in, settled, status

SEED = os.environ.get("SANDKEEP_SEED", "0")


@pytest.fixture
def crashes(site, request):
    """Yields a prefix for a sound run, then one for each kill. Most of the kills have to land."""

    def crashes(count, landed):
        yield recording(trace := site.base / "trace")
        yield from killings(trace, (SEED, request.node.name), count)
        assert not landed[0] and sum(landed) >= count // 2, landed
        request.node.user_properties.append(("faults", sum(landed)))

    return crashes


@pytest.fixture
def restored(site, image):
    def restored(*archives, **options):
        target = site.overlay(image)
        sandkeep("restore", *archives, target.root, **options)
        return read_tree(target.root)

    return restored


def running_sandkeeps():
    return set(run("pgrep", "-f", "^sandkeep (init|lazy-layer)", check=False).stdout.split())


@pytest.mark.parametrize("where", ["file", "s3"])
def test_a_killed_export_leaves_the_old_archive_or_the_new(
    site, image, source, s3, crashes, restored, where
):
    folder, landed, old = site.directory("archives"), [], site.overlay(image)
    name = folder / "a.tar" if where == "file" else f"s3://{BUCKET}/{s3.new_key()}"
    source.sh("head -c 9000000 /dev/zero >parts")
    trees = [read_tree(old.root), read_tree(source.root)]
    for prefix in crashes(24 if where == "file" else 12, landed):
        sandkeep("export", old.root, name, env=s3.env)
        done = run(*prefix, SANDKEEP, "export", source.root, name, env=s3.env, check=False)
        landed.append(done.returncode != 0)
        assert restored(name, env=s3.env) in trees[not landed[-1] :], prefix
        # Only between the two last calls has the new archive a name of its own.
        for draft in folder.glob(".*"):
            assert "rename" in prefix[-1] and restored(draft) == trees[1]
            draft.unlink()
    assert_same(trees[1], source.root)


@pytest.mark.parametrize("piped", [False, True])
def test_a_killed_restore_can_be_run_again(site, image, source, crashes, piped):
    archive, landed, expected = site.base / "a.tar", [], read_tree(source.root)
    sandkeep("export", source.root, archive)
    given = {"input": archive.read_bytes(), "text": False}
    for prefix in crashes(20, landed):
        root = site.overlay(image).root
        argv = (SANDKEEP, "restore", "-" if piped else archive, root)
        landed.append(run(*prefix, *argv, check=False, **given).returncode != 0)
        if landed[-1]:
            run(*argv, **given)
        assert_same(expected, root)


@pytest.mark.parametrize("how", ["lazy", "state"])
def test_a_killed_run_leaves_no_process_mount_or_device(
    site, image, source, crashes, restored, monkeypatch, how
):
    monkeypatch.setenv("TMPDIR", str(site.base))
    archive, saved, landed = site.base / "a.tar", site.base / "saved.tar", []
    sandkeep("export", source.root, archive)
    expected, before = read_tree(source.root), running_sandkeeps()
    for prefix in crashes(30, landed):
        mounts, devices = Path("/proc/self/mounts").read_text(), run("losetup", "-j", image).stdout
        flags = ["--lazy"] if how == "lazy" else ["--state", site.directory("state")]
        argv = (SANDKEEP, "run", "--image", image, *flags, "--save", saved)
        saved.unlink(missing_ok=True)
        done = run(*prefix, *argv, "--from", archive, "--", "true", check=False, timeout=30)
        landed.append(done.returncode != 0)
        eventually(lambda: running_sandkeeps() <= before)
        eventually(lambda it=devices: run("losetup", "-j", image).stdout == it)
        assert Path("/proc/self/mounts").read_text() == mounts
        if landed[-1] and not saved.exists():
            again = run(*argv, "--from", archive, "--", "true", check=False)
            if again.returncode:
                assert "already holds a sandbox" in again.stderr, prefix
                run(*argv, "--", "true")
        assert_same(expected, restored(saved))


def test_a_state_folder_survives_a_kill_of_its_first_run(site, crashes):
    image, landed = site.tree("chmod 751 .", busybox=True), []
    for prefix in crashes(30, landed):
        argv = (SANDKEEP, "run", "--image", image, "--state", site.directory("state"), "--")
        landed.append(run(*prefix, *argv, "true", check=False).returncode != 0)
        assert run(*argv, "stat", "-c", "%a", "/").stdout == "751\n", prefix


def survives(daemon, prefix, route, **request):
    """Makes one call under a prefix. Returns whether it succeeded."""
    with attached(prefix, daemon.process.pid), suppress(httpx.TransportError):
        ok(daemon.http.post(route, json=request))
        return True
    return False


def test_a_daemon_killed_in_an_export_can_export_again_and_thaw(
    site, image, changes, s3, crashes, restored
):
    landed = []
    for prefix in crashes(20, landed):
        box, key = site.box(image), s3.new_key()
        box.overlay.sh(changes)
        expected = read_tree(box.overlay.root)
        with box.serve() as daemon:
            daemon.start("exec sleep 987", name="worker")
            landed.append(not survives(daemon, prefix, "/archive/export", url=s3.put_url(key)))
            daemon.crash()
        with box.serve() as daemon:
            now = status(daemon)
            assert now["state"] == "quiesced" or is_writable(box), prefix
            if now.get("export", {}).get("uploaded") or not landed[-1]:
                assert s3.has(key)
            if not s3.has(key):
                ok(export(daemon, url=s3.put_url(key)))
            assert running_in(s3.read(key)) == ["worker"], prefix
            assert_same(expected, restored(s3.get_url(key)))
            assert ok(daemon.http.post("/archive/resume"))["state"] == "active"
            assert is_writable(box)
            assert run("pgrep", "-fx", "sleep 987", check=False).returncode == 1


def test_a_daemon_killed_in_a_checkpoint_leaves_the_workload_running(
    site, image, changes, s3, crashes, restored
):
    box, landed = site.box(image), []
    box.overlay.sh(changes)
    ticks = box.overlay.root / "ticks"
    with box.serve() as daemon:
        daemon.start("while :; do echo >>/ticks; sleep 0.01; done", name="worker")
        ok(export(daemon, url=s3.put_url(parent := s3.new_key()), live=True))
        daemon.crash()
    for prefix in crashes(20, landed):
        box.overlay.sh("head -c 2000000 /dev/urandom >work/large")
        request = {"url": s3.put_url(key := s3.new_key()), "parent": s3.get_url(parent)}
        with box.serve() as daemon:
            assert status(daemon)["state"] == "active"
            assert daemon.get("/process/worker")["status"] == "running"
            landed.append(not survives(daemon, prefix, "/archive/export", live=True, **request))
            daemon.crash()
        size = ticks.stat().st_size
        eventually(lambda size=size: ticks.stat().st_size > size + 1)
        if s3.has(key) or not landed[-1]:
            tree, now = restored(s3.get_url(parent), s3.get_url(key)), read_tree(box.overlay.root)
            assert_same(now | {"ticks": tree["ticks"]}, tree)


def test_a_daemon_killed_in_a_restore_starts_the_workload_once_on_whole_files(
    site, image, changes, s3, crashes
):
    first, key, landed = site.box(image), s3.new_key(), []
    first.overlay.sh(changes)
    with first.serve() as daemon:
        daemon.start("echo >>/run/starts; exec sleep 986", name="worker")
        ok(export(daemon, url=s3.put_url(key)))
    expected = read_tree(first.overlay.root)
    for prefix in crashes(24, landed):
        box = site.box(image)
        with box.serve() as daemon:
            landed.append(not survives(daemon, prefix, "/archive/import", url=s3.get_url(key)))
            daemon.crash()
        with box.serve() as daemon:
            now = settled(daemon, "restore") if "restore" in status(daemon) else {}
            if now.get("state") != "active" or daemon.get("/process") == []:
                # Nothing may run, or nothing was written, or the kill hit the worker's own start.
                assert (
                    now.get("state") == "restoring"
                    or (box.overlay.root / "app/old").exists()
                    or now["restore"]["failedRelaunches"]
                ), prefix
                ok(daemon.http.post("/archive/import", json={"url": s3.get_url(key)}))
            assert_same(expected, box.overlay.root)
            eventually(lambda: run("pgrep", "-cfx", "sleep 986", check=False).stdout == "1\n")
            assert daemon.get("/process/worker")["status"] == "running", prefix
            ok(daemon.http.delete("/process/worker/kill"))
            eventually(lambda: run("pgrep", "-fx", "sleep 986", check=False).returncode)


def test_a_restore_that_the_next_daemon_takes_up_shows_as_under_way(site, image, s3):
    first, box, key = site.box(image), site.box(image), s3.new_key()
    with first.serve() as daemon:
        daemon.start("exec sleep 985", name="worker")
        ok(export(daemon, url=s3.put_url(key)))
    with box.serve() as daemon, attached(dawdling("fsync"), daemon.process.pid):
        ok(daemon.http.post("/archive/import", json={"url": s3.get_url(key), "async": True}))
        eventually(lambda: status(daemon)["restore"]["state"] == "relaunching")
        daemon.crash()
    slow = replace(box, prefix=["strace", "-D", *dawdling("fsync")[1:], *box.prefix])
    with slow.serve() as daemon:
        now = settled(daemon, "restore")
        assert (now["state"], now["restore"]["state"]) == ("active", "succeeded")


def test_a_job_that_shows_as_ended_refuses_no_other(site, image, s3):
    box, key = site.box(image), s3.new_key()
    with box.serve() as daemon, attached(dawdling("fsync"), daemon.process.pid):
        ok(export(daemon, url=s3.put_url(key), **{"async": True}))
        settled(daemon, "export")
        ok(daemon.http.post("/archive/import", json={"url": s3.get_url(key), "async": True}))
        settled(daemon, "restore")
        assert ok(daemon.http.post("/archive/resume"))["state"] == "active"

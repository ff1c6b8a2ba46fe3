"""Every snapshot job on a filesystem that runs out of bytes or inodes, at seeded sizes."""

import random

import pytest

from harness import eventually, run, sandkeep
from harness.daemon import ok, refused
from harness.trees import assert_same, read_tree
from snapshots.archive_api import export, is_writable, running_in, status

FULL = "No space left"


@pytest.fixture
def limits(request):
    """Options for a tmpfs that is too small for `changes`."""

    def limits(count, kinds=("size", "nr_inodes")):
        chance = random.Random(request.node.name)
        sizes = {"size": range(32768, 3_000_000), "nr_inodes": range(12, 45)}
        request.node.user_properties.append(("faults", count))
        return [f"{kind}={chance.choice(sizes[kind])}" for kind in (kinds * count)[:count]]

    return limits


def enlarge(tmpfs):
    run("mount", "-o", "remount,size=1G,nr_inodes=1M", tmpfs)


def small_tmpfs(site, limit):
    """One that has limits of both kinds, since a remount cannot add one."""
    return site.tmpfs(f"size=1G,nr_inodes=1M,{limit}")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.zst"])
def test_an_export_that_does_not_fit_keeps_the_old_archive(site, image, source, limits, name):
    for limit in limits(4, ("size",)):
        folder = small_tmpfs(site, limit)
        sandkeep("export", site.overlay(image).root, folder / name)
        old = (folder / name).read_bytes()
        done = sandkeep("export", source.root, folder / name, check=False)
        assert done.returncode == 1 and "the disk is full" in done.stderr
        assert [it.read_bytes() for it in folder.iterdir()] == [old]


@pytest.mark.parametrize("piped", [False, True])
def test_a_restore_that_does_not_fit_can_be_run_again(site, image, source, limits, piped):
    sandkeep("export", source.root, archive := site.base / "a.tar")
    given = {"input": archive.read_bytes(), "text": False}
    for limit in limits(8):
        storage = small_tmpfs(site, limit)
        argv = ("restore", "-" if piped else archive, site.overlay(image, storage=storage).root)
        done = sandkeep(*argv, check=False, **given)
        assert done.returncode == 1 and b"the disk is full" in done.stderr, limit
        enlarge(storage)
        sandkeep(*argv, **given)
        assert_same(source.root, argv[-1])


def test_run_starts_nothing_in_a_state_folder_that_is_too_small(site, image, source, limits):
    sandkeep("export", source.root, archive := site.base / "a.tar")
    for limit in ["nr_inodes=2", "nr_inodes=3", "nr_inodes=4", *limits(6)]:
        state = small_tmpfs(site, limit)
        argv = ("run", "--image", image, "--state", state, "--from", archive, "--")
        done = sandkeep(*argv, "echo", "started", check=False)
        assert (done.returncode, done.stdout) == (1, "") and FULL in done.stderr, limit
        enlarge(state)
        assert sandkeep(*argv, "cat", "/work/large", text=False).stdout == (
            (source.root / "work/large").read_bytes()
        )


def test_an_import_that_does_not_fit_can_be_given_up_or_run_again(site, image, source, s3, limits):
    sandkeep("export", source.root, s3.put_url(key := s3.new_key()))
    for number, limit in enumerate(limits(8)):
        storage = small_tmpfs(site, limit)
        # The box hides its own mount of the storage.
        run("mount", "--bind", storage, other_mount := site.directory("bound"))
        box = site.box(image, storage)
        with box.serve() as daemon:
            refused(daemon.http.post("/archive/import", json={"url": s3.get_url(key)}), 500, FULL)
            assert status(daemon)["state"] == "restoring"
            if number % 4 < 2:
                assert ok(daemon.http.post("/archive/resume"))["state"] == "active", limit
                daemon.sh("rm -r /work")
            enlarge(other_mount)
            ok(daemon.http.post("/archive/import", json={"url": s3.get_url(key)}))
            assert_same(source.root, box.overlay.root)


def test_a_root_that_is_full_can_be_exported_and_opened_again(site, image, source, s3):
    box, key = site.box(image, small_tmpfs(site, "size=1M,nr_inodes=40")), s3.new_key()
    with box.serve() as daemon:
        daemon.run("cat /dev/zero >/tmp/bytes; while mktemp; do :; done")
        ok(export(daemon, url=s3.put_url(key)))
        sandkeep("restore", s3.get_url(key), (target := site.overlay(image)).root)
        assert_same(box.overlay.root, target.root)
        sandkeep("export", source.root, s3.put_url(key))
        refused(daemon.http.post("/archive/import", json={"url": s3.get_url(key)}), 500, FULL)
        assert ok(daemon.http.post("/archive/resume"))["state"] == "active"
        daemon.sh("rm /tmp/*")


def test_a_checkpoint_that_does_not_fit_leaves_the_workload_running(
    site, image, changes, s3, limits
):
    box = site.box(image)
    box.overlay.sh(changes)
    run(*box.prefix, "/bin/sh", "-ec", "mkdir /run/capture; mount -t tmpfs x /run/capture")
    with box.serve("--capture-dir", "/run/capture") as daemon:
        daemon.start("while :; do echo >>/ticks; sleep 0.01; done")
        for limit in limits(4, ("size",)):
            daemon.sh(f"mount -o remount,{limit} /run/capture")
            refused(export(daemon, url=s3.put_url(key := s3.new_key()), live=True), 500, FULL)
            assert not s3.has(key) and daemon.sh("ls -A /run/capture") == ""
            before = daemon.sh("wc -c /ticks")
            eventually(lambda before=before: daemon.sh("wc -c /ticks") != before)


def test_an_export_that_cannot_note_its_freeze_stops_nothing(site, image, s3):
    box, key = site.box(image), s3.new_key()
    run(
        *box.prefix,
        "/bin/sh",
        "-ec",
        "mkdir /run/state; mount -t tmpfs -o size=1M,mode=700 x /run/state",
    )
    with box.serve() as daemon:
        daemon.start("sleep 99", name="worker")
        run(*box.prefix, "/bin/dd", "if=/dev/zero", "of=/run/state/ballast", check=False)
        before = read_tree(box.overlay.root)
        refused(export(daemon, url=s3.put_url(key)), 500, FULL)
        assert status(daemon)["state"] == "active" and not s3.has(key)
        assert_same(before, box.overlay.root)
        assert daemon.get("/process/worker")["status"] == "running" and is_writable(box)
        run(*box.prefix, "/bin/rm", "/run/state/ballast")
        ok(export(daemon, url=s3.put_url(key)))
        assert running_in(s3.read(key)) == ["worker"]

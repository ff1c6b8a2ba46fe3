"""Drives in a sandbox that is exported and restored."""

import json
import os
import shutil
import signal
import tarfile
from contextlib import contextmanager
from io import BytesIO

import pytest

from harness import eventually, run, sandkeep
from harness.daemon import ok
from harness.drive import server_of
from harness.overlay import pack

# It holds a file open, and fails at once if it starts without its drive.
WORKER = (
    "cat /work/marker >>/starts || exit; exec 3>>/work/log; echo line >&3; touch /up; exec sleep 99"
)


@pytest.fixture
def image(site):
    return pack(site.tree(busybox=True))


def attach(daemon, **fields):
    return ok(
        daemon.http.post(
            "/drives/mount", json={"driveName": "data", "mountPath": "/work", **fields}
        )
    )


def export(daemon, s3):
    """The URL of the archive, and the names in it."""
    key = s3.new_key()
    assert ok(daemon.http.post("/archive/export", json={"url": s3.put_url(key)}))["uploaded"]
    with tarfile.open(fileobj=BytesIO(s3.read(key))) as archive:
        return {"BL_ARCHIVE_IMPORT_URL": s3.get_url(key)}, archive.getnames()


def await_restore(daemon):
    def finished():
        restore = daemon.get("/archive/status").get("restore", {})
        return "finishedAt" in restore and restore

    assert eventually(finished, 60)["state"] == "succeeded"


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_a_restore_mounts_the_drives_again_before_it_relaunches(request, site, image, s3, kind):
    share = request.getfixturevalue(kind)

    @contextmanager
    def sandbox(**options):
        if kind == "local":
            with site.run(image, **options) as running:
                yield running.daemon
        else:
            with site.box(image).serve("--store", share.store, **options) as daemon:
                yield daemon

    with sandbox() as daemon:
        attach(daemon, drivePath=share.subpath)
        attach(daemon, drivePath=share.subpath, mountPath="/view", readOnly=True, uidMap="7")
        mounts = daemon.get("/drives/mount")
        daemon.sh("echo mounted >/work/marker")
        daemon.start(WORKER, name="worker")
        eventually(lambda: daemon.run("test -e /up")["exitCode"] == 0)
        source, names = export(daemon, s3)
        assert "starts" in names and not [name for name in names if "marker" in name]
        assert (share.mount() / "log").read_text() == "line\n"

    with sandbox(env=source) as daemon:
        await_restore(daemon)
        assert daemon.get("/drives/mount") == mounts
        eventually(lambda: daemon.sh("cat /starts") == "mounted\n" * 2)
        assert daemon.sh("stat -c %u /view/marker; ! touch /view/x") == "7\n"


def test_a_state_folder_keeps_the_drives_and_the_processes(site, image):
    state = ("--state", site.base / "state")
    with site.run(image, *state) as first:
        attach(first.daemon)
        first.daemon.sh("echo mounted >/work/marker")
        first.daemon.start(WORKER, name="worker")
        eventually(lambda: first.daemon.run("test -e /up")["exitCode"] == 0)
    argv = ("run", "--image", image, *state, "--store", site.base / "store")
    assert sandkeep(*argv, "cat", "/work/marker").stdout == "mounted\n"
    with site.run(image, *state) as third:
        eventually(lambda: third.daemon.sh("cat /starts") == "mounted\n" * 2)


def test_a_store_on_the_own_root_is_saved_with_it(site, image, s3):
    with site.box(image).serve() as daemon:
        attach(daemon)
        daemon.sh("echo mounted >/work/marker")
        daemon.start("exec 3>>/work/log; echo line >&3; touch /up; exec sleep 99")
        eventually(lambda: daemon.run("test -e /up")["exitCode"] == 0)
        source, names = export(daemon, s3)
        assert daemon.get("/archive/status")["readOnlyRoot"]
    assert [name for name in names if "marker" in name] == ["var/lib/sandkeep/drives/data/marker"]
    with site.box(image).serve(env=source) as daemon:
        await_restore(daemon)
        assert daemon.sh("cat /work/marker; head -1 /work/log") == "mounted\nline\n"


def test_an_export_passes_by_a_dead_mount_and_records_it(site, image, s3):
    with site.box(image).serve() as daemon:
        attach(daemon, drivePath="/doomed")
        # With a file in place of the subpath, the mount cannot be replaced.
        daemon.sh("cd /var/lib/sandkeep/drives/data; mv doomed aside; touch doomed")
        os.kill(server_of("/doomed"), signal.SIGKILL)
        eventually(lambda: "not connected" in daemon.run("ls /work")["stderr"])
        key = s3.new_key()
        ok(daemon.http.post("/archive/export", json={"url": s3.put_url(key)}))
        assert b'"/doomed"' in s3.read(key)


def test_export_and_unmount_finish_while_files_vanish_under_a_slow_reader(remote, site, image, s3):
    root, host = remote.mount(), remote.host(also=[s3.port])
    (root / "d").mkdir()
    for number in range(12):
        (root / "d" / str(number)).write_bytes(os.urandom(1_500_000))
    box = site.box(image)
    box.prefix = (*host.prefix, *box.prefix)
    with box.serve("--store", remote.store) as daemon:

        def call(method, path, **body):
            """The daemon listens on the other host."""
            request = ("-X", method, daemon.url + path, "--json", json.dumps(body))
            return run(*host.prefix, "curl", "-sS", "--fail-with-body", *request, timeout=60).stdout

        for path in ("/a", "/b"):
            call(
                "POST", "/drives/mount", driveName="data", drivePath=remote.subpath, mountPath=path
            )
            call(
                "POST",
                "/process",
                command=f"while :; do cat {path}/d/* >/dev/null 2>&1; touch /up; sleep 0.01; done",
            )
        eventually((box.overlay.root / "up").exists)
        host.fault("delay", 0.05)
        shutil.rmtree(root / "d")
        call("DELETE", "/drives/mount/a")
        assert json.loads(call("POST", "/archive/export", url=s3.put_url(s3.new_key())))["uploaded"]


def test_a_command_does_not_start_without_the_archives_drives(site, image):
    archive = site.base / "a.tar"
    with site.run(image, "--save", archive) as first:
        attach(first.daemon)
    (site.base / "broken").mkdir()
    (site.base / "broken/data").touch()
    flags = ("--image", image, "--from", archive, "--store", site.base / "broken")
    for api in ((), ("--port", 0)):
        done = sandkeep("run", *flags, *api, "--", "echo", "started", check=False)
        assert (done.returncode, done.stdout) == (1, "") and "drives" in done.stderr

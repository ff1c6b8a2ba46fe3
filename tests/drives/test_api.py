"""`/drives/mount`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import pytest

from harness import eventually, mounted, run, sh
from harness.daemon import ok, refused, serve
from harness.drive import attach, drive_mounts, server_of

pytestmark = pytest.mark.usefixtures("unmount_leftovers")


def test_mount_list_and_unmount(share):
    path = share.scratch / "a b/mount"
    with share.daemon() as daemon:
        assert daemon.get("/drives/mount") == {"mounts": []}
        info = {
            "driveName": "data",
            "drivePath": share.subpath,
            "mountPath": str(path),
            "readOnly": False,
        }
        for _ in range(2):
            reply = ok(attach(daemon, str(path)[1:] + "/", drivePath=share.subpath[1:] + "/"))
            assert reply == {"success": True, "message": "Drive mounted", **info}
        assert daemon.get("/drives/mount") == {"mounts": [info]}

        server = server_of(share.subpath)
        with open(path / "f", "wb", buffering=0) as file:
            file.write(b"flushed while open")
            assert ok(daemon.http.delete(f"/drives/mount/{path}"))["mountPath"] == str(path)
            assert (share.mount() / "f").read_text() == "flushed while open"
        assert daemon.get("/drives/mount") == {"mounts": []} and os.listdir(path) == []
        eventually(lambda: not Path(f"/proc/{server}").exists())
        refused(daemon.http.delete(f"/drives/mount{path}"), 400, "no drive is mounted")


def test_bad_requests_and_conflicts(local):
    path = local.scratch / "m"
    (local.scratch / "file").touch()
    (local.scratch / "link").symlink_to(path)
    with (
        local.daemon() as daemon,
        mounted(local.scratch / "tmpfs", "-t", "tmpfs", "other") as other,
    ):
        for fields, cause in [
            ({"driveName": "-x"}, "drive name"),
            ({"driveName": ""}, "drive name"),
            ({"driveName": None}, "driveName"),
            ({"mountPath": "/"}, "other than /"),
            ({"mountPath": f"{path}/../x"}, "'..'"),
            ({"mountPath": f"{path}/{'x/' * 256}"}, "512"),
            ({"mountPath": f"{local.scratch}/file"}, "Not a directory"),
            ({"drivePath": "../other"}, "'..'"),
            ({"uidMap": "-1"}, "uidMap"),
        ]:
            refused(attach(daemon, path, **fields), 400, cause)
        refused(attach(daemon, path, drivePath="absent", readOnly=True), 500, "No such file")
        refused(attach(daemon, other), 409, "another filesystem")
        refused(daemon.http.delete(f"/drives/mount{other}"), 400, "no drive")
        ok(attach(daemon, path))
        refused(attach(daemon, path, drivePath="sub"), 409, "already mounted")
        refused(attach(daemon, local.scratch / "link", driveName="other"), 409, "already mounted")
        refused(attach(daemon, path, readOnly=True), 409, "for writing")
        assert len(daemon.get("/drives/mount")["mounts"]) == 1


def test_id_maps_come_from_the_request_then_the_environment_then_the_user(local):
    run("install", "-d", "-o", 1000, local.scratch / "home")
    with local.daemon("--user", "1000:1001", env={"BLFS_GID_MAP": 5}) as daemon:
        for name, fields, expected in [
            ("a", {}, ("1000", "5")),
            ("b", {"gidMap": "6", "readOnly": True}, ("1000", "6")),
        ]:
            reply = ok(attach(daemon, path := local.scratch / "home" / name, **fields))
            assert (reply["uidMap"], reply["gidMap"]) == expected
            assert (str(path.stat().st_uid), str(path.stat().st_gid)) == expected
        assert daemon.sh(f"cd {local.scratch}/home; echo hi >a/f; cat b/f; ! touch b/g") == "hi\n"


def test_a_tokenless_caller_mounts_only_where_its_user_may_write(local):
    home = local.scratch / "home"
    run("install", "-d", "-o", 1000, home)
    run("mkdir", "-m", "1777", local.scratch / "sticky")
    (local.scratch / "roots").mkdir()
    (home / "link").symlink_to(local.scratch / "roots")
    with local.daemon("--user", "1000") as daemon:
        for path in ("roots", "roots/new", "home/link", "sticky"):
            refused(attach(daemon, local.scratch / path), 403)
        assert os.listdir(local.scratch / "roots") == []
        ok(attach(daemon, local.scratch / "sticky/mine"))
        ok(attach(daemon, home / "lent"))
        ok(daemon.http.delete(f"/drives/mount{local.scratch}/sticky/mine"))
        with mounted(local.scratch / "beneath", "--bind", home) as beneath:
            os.chown(beneath / "lent", 0, 0)
        refused(daemon.http.delete(f"/drives/mount{home}/lent"), 403)
        assert drive_mounts() == [str(home / "lent")]


def serves(path):
    return run("cat", path / "f", check=False).stdout == "kept"


def test_a_dead_mount_is_replaced_unasked(share):
    path = share.scratch / "m"
    with share.daemon() as daemon:
        ok(attach(daemon, path, drivePath=share.subpath))
        (path / "f").write_text("kept")
        for _ in range(2):
            os.kill(server := server_of(share.subpath), signal.SIGKILL)
            eventually(lambda: not Path(f"/proc/{server}").exists() and serves(path))
        ok(attach(daemon, path, drivePath=share.subpath))
        assert drive_mounts() == [str(path)] and len(daemon.get("/drives/mount")["mounts"]) == 1
        run("umount", path)
        eventually(lambda: daemon.get("/drives/mount") == {"mounts": []})


def test_mounts_outlive_the_daemon_and_the_next_one_takes_over(local):
    alive, killed = local.scratch / "alive", local.scratch / "killed"
    with local.daemon() as daemon:
        for path in (alive, killed):
            ok(attach(daemon, path, drivePath=f"/{path.name}"))
            (path / "f").write_text("kept")
        mounts = daemon.get("/drives/mount")
        daemon.crash()
    assert serves(alive)
    os.kill(server_of("/killed"), signal.SIGKILL)
    with local.daemon() as daemon:
        eventually(lambda: serves(killed))
        assert daemon.get("/drives/mount") == mounts
        ok(daemon.http.delete(f"/drives/mount{alive}"))
        assert drive_mounts() == [str(killed)]


def test_a_dead_mount_is_listed_and_does_not_spoil_a_watch(local):
    parent = local.scratch / "parent"
    with local.daemon() as first:
        ok(attach(first, parent / "dead", drivePath=local.subpath))
        first.crash()
    os.kill(server_of(local.subpath), signal.SIGKILL)
    eventually(lambda: run("stat", parent / "dead", check=False).returncode)
    with serve() as daemon:
        listed = daemon.get(f"/filesystem/{parent}")["subdirectories"]
        assert [it["name"] for it in listed] == ["dead"]
        with daemon.http.stream("GET", f"/watch/filesystem/{parent}/**") as events:
            (parent / "new").touch()
            assert '"new"' in next(line for line in events.iter_lines() if "CREATE" in line)


def test_a_mount_that_hangs_holds_up_no_other(local):
    with local.daemon() as daemon, ThreadPoolExecutor(1) as pool:
        ok(attach(daemon, local.scratch / "first", drivePath=local.subpath))
        os.kill(server_of(local.subpath), signal.SIGSTOP)
        try:
            stuck = pool.submit(attach, daemon, local.scratch / "first/inner", drivePath="/inner")
            assert not wait([stuck], 0.5).done
            ok(attach(daemon, local.scratch / "second", drivePath="/second"))
            assert not stuck.done()
        finally:
            os.kill(server_of(local.subpath), signal.SIGCONT)
        ok(stuck.result(60))


def is_served_by(local, path, subpath):
    """Whether a write at `path` reaches that subpath of the drive."""
    name = os.urandom(8).hex()
    with suppress(OSError):
        (path / name).touch()
    return (local.store / f"data{subpath}" / name).exists()


@pytest.mark.parametrize("killed", ["a", "ab", "ba", "cba", "abc"])
def test_drives_inside_another_come_back_with_it(local, killed):
    top = local.scratch / "a"
    with local.daemon() as daemon:
        for name, path in zip("abc", (top, top / "old/b", top / "old/b/c"), strict=True):
            ok(attach(daemon, path, drivePath=f"/{name}"))
        (top / "old").rename(top / "new")
        mounts, earlier = daemon.get("/drives/mount"), {it: server_of(f"/{it}") for it in "abc"}
        for name in killed:
            with suppress(ProcessLookupError):
                os.kill(earlier[name], signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{earlier['c']}").exists())
        eventually(lambda: is_served_by(local, top / "new/b/c", "/c"))
        eventually(lambda: is_served_by(local, top / "new/b", "/b"))
        eventually(lambda: daemon.get("/drives/mount") == mounts)


def test_an_inner_drive_that_cannot_come_back_at_once_holds_up_no_other(local):
    top, blocked = local.scratch / "a", local.store / "data/b"
    with local.daemon() as daemon:
        for name, path in zip("abc", (top, top / "b", top / "c"), strict=True):
            ok(attach(daemon, path, drivePath=f"/{name}"))
        blocked.rmdir()
        blocked.touch()
        os.kill(server_of("/a"), signal.SIGKILL)
        eventually(lambda: "cannot replace" in daemon.log)
        eventually(lambda: is_served_by(local, top / "c", "/c"))
        blocked.unlink()
        eventually(lambda: is_served_by(local, top / "b", "/b"))


def test_drives_are_followed_when_directories_above_them_are_renamed(local):
    with local.daemon() as daemon:
        for name in ("next", "current"):
            ok(attach(daemon, local.scratch / name / "data", drivePath=f"/{name}"))
        sh("mv current old; mv next current", local.scratch)
        ok(daemon.http.delete(f"/drives/mount{local.scratch}/current/data"))
        os.kill(server_of("/current"), signal.SIGKILL)
        eventually(lambda: is_served_by(local, local.scratch / "old/data", "/current"))
        (left,) = daemon.get("/drives/mount")["mounts"]
        assert [left["mountPath"]] == drive_mounts() == [f"{local.scratch}/old/data"]


def test_a_covered_drive_is_not_said_to_be_unmounted(local):
    lower, upper = local.scratch / "p/q", local.scratch / "p"
    with local.daemon() as daemon:
        for path in (lower, upper):
            ok(attach(daemon, path))
        refused(daemon.http.delete(f"/drives/mount{lower}"), 409, "covers")
        for path in (upper, lower):
            ok(daemon.http.delete(f"/drives/mount{path}"))
        assert drive_mounts() == []


def test_the_way_to_a_mount_point_is_open_whatever_the_umask(local):
    with local.daemon(prefix=("sh", "-c", 'umask 077; exec "$@"', "sh")) as daemon:
        ok(attach(daemon, local.scratch / "new/shared"))
        assert (local.scratch / "new").stat().st_mode & 0o777 == 0o755

"""What is particular to the directory store, and the command's own errors."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import SANDKEEP, mounted, run, sandkeep, sh
from harness.drive import drive, drive_mounts
from harness.kernel import KERNEL


def test_a_drive_is_a_plain_directory_in_a_private_store(scratch):
    with drive(scratch / "new/store", scratch / "new/mount", name="My_drive") as mount:
        (mount.path / os.fsdecode(b"any\xff\nname")).write_text("data")
    assert (scratch / "new/store/My_drive" / os.fsdecode(b"any\xff\nname")).read_text() == "data"
    assert stat.S_IMODE((scratch / "new/store").stat().st_mode) == 0o700


def test_passthrough_needs_no_server_for_reads(local):
    mount = local.serve()
    (mount.path / "f").write_bytes(b"direct")
    with open(mount.path / "f", "rb") as file, ThreadPoolExecutor(1) as reader:
        # An older kernel has to ask the server.
        mount.server.send_signal(signal.SIGSTOP if KERNEL >= (6, 9) else signal.SIGCONT)
        try:
            assert reader.submit(os.pread, file.fileno(), 9, 0).result(5) == b"direct"
        finally:
            mount.server.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("backing", ["ext4", "overlay"])
def test_other_backing_filesystems(scratch, backing):
    """ext4 reuses inode numbers at once, and an overlay is a stack already."""
    sh("mkdir lower upper work; truncate -s 64M image; mkfs.ext4 -q image", scratch)
    layers = f"lowerdir={scratch}/lower,upperdir={scratch}/upper,workdir={scratch}/work"
    how = (
        ("-o", "loop", scratch / "image")
        if backing == "ext4"
        else ("-t", "overlay", "-o", layers, "o")
    )
    with (
        mounted(scratch / "fs", *how) as fs,
        drive(fs, scratch / "a") as a,
        drive(fs, scratch / "b") as b,
    ):
        for number in range(30):
            sh(
                f"rm -rf x; mkdir x; cd x; rmdir ../x; mkdir {a.path}/x; echo {number} >{a.path}/x/f",
                a.path,
            )
            assert (b.path / "x/f").read_text() == f"{number}\n"
            sh("rm -r x; echo file >x", b.path)
            assert (a.path / "x").read_text() == "file\n"
            (b.path / "x").unlink()


def test_a_subpath_never_follows_a_symlink(scratch):
    sh("mkdir -p store/data store/other; ln -s ../other store/data/link", scratch)
    done = sandkeep(
        "drive",
        "mount",
        "data",
        scratch / "m",
        "--store",
        scratch / "store",
        "--path",
        "link/x",
        check=False,
    )
    assert done.returncode == 1 and "cannot open /link/x in drive data" in done.stderr
    assert os.listdir(scratch / "store/other") == []


def test_a_mount_inside_the_store_is_not_entered(local):
    root = local.mount()
    with mounted(local.store / f"data{local.subpath}/inner", "-t", "tmpfs", "inner") as inner:
        (inner / "secret").touch()
        assert run("ls", root / "inner", check=False).returncode


def test_the_command_replaces_a_dead_mount(scratch):
    with drive(scratch / "store", scratch / "m") as dead:
        (dead.path / "f").write_text("kept")
        dead.server.kill()
        dead.server.wait(10)
        with drive(scratch / "store", scratch / "m") as mount:
            assert (mount.path / "f").read_text() == "kept"
            assert drive_mounts().count(str(mount.path)) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["../up"], "a drive name"),
        (["a" * 129], "a drive name"),
        (["d", "--path", "a/../.."], "'..'"),
        (["d", "--path", "absent", "--read-only"], "No such file"),
        (["d", "--uid-map", "root"], "not a numeric"),
        (["d", "--store", "s3://bucket"], "seaweedfs://HOST:PORT"),
        (["d", "--store", "seaweedfs://127.0.0.1:1?prxy"], "unknown option"),
        (["d", "--store", "seaweedfs://127.0.0.1:1"], "127.0.0.1:10001: Connection refused"),
    ],
)
def test_bad_arguments_name_their_cause(scratch, arguments, cause):
    environment = os.environ | {"SANDKEEP_STORE": str(scratch / "store")}
    done = sandkeep(
        "drive", "mount", arguments[0], scratch / "m", *arguments[1:], check=False, env=environment
    )
    assert done.returncode and cause in done.stderr


def test_another_user_mounts_through_fusermount_also_over_a_dead_mount(scratch):
    sh(f"install -d -o nobody home; cp {SANDKEEP} .; mknod -m 666 fuse c 10 229", scratch)
    # In a mount namespace of its own, where that user may open the device.
    session = """mount --bind fuse /dev/fuse; cd home
        setpriv --reuid=nobody --regid=nogroup --clear-groups bash -ec '
            coproc ../sandkeep drive mount data m --store store; server=$!
            read -t 30 -u $COPROC; echo mine >m/f; kill -9 $server; wait $server || true
            coproc ../sandkeep drive mount data m --store store; server=$!
            read -t 30 -u $COPROC; cat m/f; kill $server; wait $server; ls m'"""
    assert run("unshare", "-m", "sh", "-ec", session, cwd=scratch).stdout == "mine\n"
    assert (scratch / "home/store/data/f").read_text() == "mine\n"

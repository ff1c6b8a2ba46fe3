"""An image that holds the binary and nothing else: no library, /dev, /proc, /etc or /tmp."""

import os
import shutil

import pytest

from harness import SANDKEEP, run, sandkeep, sh
from harness.daemon import ok
from harness.sandboxd import pb, process_service
from shipping.containers import NAMESPACES, container, first_process


@pytest.fixture
def bare(site):
    image = site.directory("bare")
    shutil.copy(SANDKEEP, image / "sandkeep")
    return image


def test_it_serves_as_the_first_program_of_a_machine(bare):
    argv = (*NAMESPACES, "env", "-i", shutil.which("chroot"), bare, "/sandkeep")
    with first_process(*argv, "--port", 0, "--grpc-port", 0) as daemon:
        ok(daemon.http.put("/v1/files/greeting", content=b"hello"))
        assert daemon.get("/filesystem//workspace/greeting")["content"] == "hello"
        config = pb.ProcessConfig(command=["/sandkeep", "--version"])
        reply = process_service(daemon).Execute(pb.ExecuteRequest(config=config))
        assert reply.stdout.decode() == sandkeep("--version").stdout
        assert "sh" in daemon.http.post("/process", json={"command": "true"}).json()["error"]


def test_as_the_first_program_it_adds_the_links_that_udev_would(bare):
    sh("mkdir dev; cp -a /dev/null dev", bare)
    with first_process(*NAMESPACES, "chroot", bare, "/sandkeep", "--port", 0):
        links = sh("readlink dev/fd dev/stdin dev/stdout dev/stderr", bare).split()
    assert links == ["/proc/self/fd", "fd/0", "fd/1", "fd/2"]


def test_a_sandbox_on_it_is_saved_and_brought_back(site, bare):
    archive, flags = site.base / "box.tar", ("--image", bare, "--store", site.base / "store")
    with site.run(bare, "--save", archive) as box:
        ok(box.daemon.http.put("/filesystem//greeting", json={"content": "hello"}))
    changes = sandkeep("run", *flags, "--from", archive, "--lazy", "--", "/sandkeep", "diff", "/")
    assert "A greeting" in changes.stdout.replace("/", "")
    assert os.listdir(bare) == ["sandkeep"]


def test_it_runs_sandboxes_from_a_container_of_its_own(site, bare):
    """The engine mounts /proc, /sys and /dev, and makes no /tmp."""
    for name in ("proc", "sys", "dev"):
        (bare / name).mkdir()
    box = container(site, add=["sys_admin"], devices=["fuse"], image=bare)
    shutil.copytree(site.tree(busybox=True), box.root / "image", symlinks=True)
    script = "echo hello >/greeting"
    box.sandkeep("run", "--image", "/image", "--save", "/box.tar", "--", "/bin/sh", "-c", script)
    restore = ("run", "--image", "/image", "--from", "/box.tar", "--lazy")
    assert box.sandkeep(*restore, "--", "/bin/cat", "/greeting").stdout == "hello\n"


def test_under_another_first_program_it_asks_for_what_it_needs(site, bare):
    overlay = site.overlay(site.tree())
    overlay.sh("echo hello >greeting")
    sandkeep("export", overlay.root, bare / "box.tar")
    inside = ("chroot", bare, "/sandkeep")
    assert "greeting" in run(*inside, "inspect", "--list", "--verify", "box.tar").stdout
    for command in ("serve", "run", "restore box.tar /", "drive mount data /mnt"):
        assert "mount /proc first" in run(*inside, *command.split(), check=False).stderr
    assert sorted(os.listdir(bare)) == ["box.tar", "sandkeep"]

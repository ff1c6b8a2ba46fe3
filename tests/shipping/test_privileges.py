"""What docs/deploy.md says that each feature needs, and what it says without that."""

import base64
import json
import os

import pytest

from harness import eventually, free_port, sandkeep
from harness.daemon import ok
from harness.overlay import pack
from harness.sandboxd import pb, process_service, shell
from harness.terminal import terminal
from shipping.containers import container

DEVICES = ("fuse", "net/tun")
UNPRIVILEGED = pytest.mark.parametrize("user", ["1000:1000", "0:0"])


def key():
    return base64.b64encode(os.urandom(32)).decode()


def tunnel():
    config = {"local_ip": "10.77.0.2/24", "peer_endpoint": "127.0.0.1:51821"}
    config |= {"private_key": key(), "peer_public_key": key()}
    return {"config": base64.b64encode(json.dumps(config).encode()).decode()}


def assert_lacks(reply, missing):
    assert not reply.is_success and missing in reply.json()["error"], reply.text
    assert "/proc/self" not in reply.text


def assert_command_lacks(box, command, missing):
    done = box.sandkeep(*command.split(), check=False)
    assert done.returncode == 1 and missing in done.stderr, (command, done.stderr)


@pytest.fixture
def archive(site):
    overlay, path = site.overlay(site.tree()), site.base / "box.tar"
    overlay.sh("echo hello >greeting")
    sandkeep("export", overlay.root, path)
    return path.read_bytes()


@pytest.fixture
def url(archive, s3):
    s3.write(name := s3.new_key(), archive)
    return s3.get_url(name)


@UNPRIVILEGED
def test_files_and_processes_need_no_privilege(site, user):
    with container(site, user).launch("--port", 0, "--grpc-port", 0) as daemon:
        assert daemon.sh("id -u") == f"{user.split(':')[0]}\n"
        ok(daemon.http.put("/filesystem//workspace/a", json={"content": "one"}))
        ok(daemon.http.put("/v1/files/b", content=b"two"))
        reply = process_service(daemon).Execute(pb.ExecuteRequest(config=shell("cat a b")))
        assert reply.stdout == b"onetwo"
        found = daemon.get("/filesystem-content-search//workspace", query="two")
        assert found["total"] == 1

        daemon.start("sleep 600", name="server")
        ok(daemon.http.delete("/process/server/kill"))
        eventually(lambda: daemon.get("/process/server")["status"] == "killed")
        with terminal(daemon) as session:
            session.enter("echo $((6 * 7))", "42")


@UNPRIVILEGED
def test_the_other_routes_name_what_is_missing_and_stop_nothing(site, s3, url, user):
    box = container(site, user, devices=DEVICES)
    with box.launch("--port", 0, "--store", "/workspace/store") as daemon:
        daemon.start("sleep 600", name="server")
        post, upload = daemon.http.post, s3.put_url(s3.new_key())
        for request in ({"url": upload}, {"url": upload, "live": True}, {"dryRun": True}):
            assert_lacks(post("/archive/export", json=request), "CAP_SYS_ADMIN")
        assert_lacks(post("/archive/import", json={"url": url}), "CAP_SYS_ADMIN")
        assert_lacks(
            post("/drives/mount", json={"driveName": "data", "mountPath": "/mnt/data"}),
            "CAP_SYS_ADMIN" if user == "0:0" else "fusermount3",
        )
        assert_lacks(daemon.http.put("/network/tunnel/config", json=tunnel()), "CAP_NET_ADMIN")
        assert daemon.get("/archive/status")["state"] == "active"
        assert daemon.get("/process/server")["status"] == "running"


@UNPRIVILEGED
def test_a_boot_that_may_not_restore_says_so_and_can_go_on(site, url, user):
    with container(site, user).launch("--port", 0, env={"BL_ARCHIVE_IMPORT_URL": url}) as daemon:
        error = eventually(lambda: daemon.get("/archive/status")["restore"].get("error"))
        assert "CAP_SYS_ADMIN" in error
        eventually(lambda: daemon.http.post("/archive/resume").status_code != 409)
        assert daemon.sh("echo on") == "on\n"


@UNPRIVILEGED
def test_the_commands_name_what_is_missing(site, archive, user):
    box = container(site, user, devices=DEVICES)
    (box.root / "box.tar").write_bytes(archive)
    (box.root / "base.erofs").write_bytes(pack(site.tree()).read_bytes())
    assert "greeting" in box.sandkeep("inspect", "--list", "--verify", "box.tar").stdout
    snapshots = [
        "run -- true",
        "run --image base.erofs",
        "diff /",
        "export / -",
        "restore box.tar /",
    ]
    for command in snapshots:
        assert_command_lacks(box, command, "CAP_SYS_ADMIN")
    for command in ("browse box.tar /mnt/a", "drive mount data /mnt/b --store /workspace/store"):
        assert_command_lacks(box, command, "CAP_SYS_ADMIN" if user == "0:0" else "fusermount3")


def test_a_missing_device_is_named(site, archive):
    box = container(site, add=["sys_admin", "net_admin"])
    (box.root / "box.tar").write_bytes(archive)
    (box.root / "base.erofs").write_bytes(pack(site.tree()).read_bytes())
    for command in ("browse box.tar /mnt", "drive mount data /mnt", "run --from box.tar --lazy"):
        assert_command_lacks(box, command, "/dev/fuse")
    assert_command_lacks(box, "run --image base.erofs", "/dev/loop-control")
    with box.launch("--port", 0) as daemon:
        mount = {"driveName": "data", "mountPath": "/mnt/data"}
        assert_lacks(daemon.http.post("/drives/mount", json=mount), "/dev/fuse")
        assert_lacks(daemon.http.put("/network/tunnel/config", json=tunnel()), "/dev/net/tun")
        assert_lacks(daemon.http.post("/archive/export", json={"dryRun": True}), "sandkeep run")
        assert daemon.sh("echo on") == "on\n"


def test_snapshots_and_drives_need_only_what_is_documented(site, s3):
    """`run` takes the container's own root for its image."""
    box, name = container(site, add=["sys_admin"], devices=["fuse"]), s3.new_key()
    with box.launch("run", "--port", 0, "--no-auth") as daemon:
        ok(daemon.http.post("/drives/mount", json={"driveName": "data", "mountPath": "/mnt/data"}))
        daemon.sh("echo shared >/mnt/data/note; echo own >/note; rm /untouched; chown 5:6 /note")
        daemon.start("sleep 600", name="server")
        ok(daemon.http.post("/archive/export", json={"url": s3.put_url(name), "live": True}))
        ok(daemon.http.post("/archive/export", json={"url": s3.put_url(name)}))
        assert daemon.get("/archive/status")["readOnlyRoot"]
    script = "cat /note /mnt/data/note; stat -c %u:%g /note; test ! -e /untouched"
    for flags in ((), ("--lazy",)):
        done = box.sandkeep("run", "--from", s3.get_url(name), *flags, "--", "sh", "-ec", script)
        assert done.stdout == "own\nshared\n5:6\n"


def test_the_tunnel_needs_only_what_is_documented(site):
    with container(site, add=["net_admin"], devices=["net/tun"]).launch("--port", 0) as daemon:
        ok(daemon.http.put("/network/tunnel/config", json=tunnel()))
        assert "10.77.0.2" in daemon.sh("ip address show wg0")
        ok(daemon.http.delete("/network/tunnel"))


def test_a_server_that_changes_its_user_is_waited_for(site):
    with container(site).launch("--port", 0) as daemon:
        port = free_port()
        server = f"su agent -c 'httpd -f -p {port}'"
        assert daemon.start(server, waitForPorts=[port], timeout=10)["status"] == "running"

"""`/upgrade`, from a release server on loopback."""

import json
import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path

import grpc
import pytest

from harness import SANDKEEP, eventually, run
from harness.daemon import half_sent, ok, refused, serve
from harness.proxy import proxy
from harness.releases import build, get, outcome, release, release_server, upgrade
from harness.sandboxd import pb, process_service, shell
from harness.terminal import terminal
from network import test_tunnel as tunnel

network = tunnel.network

COUNTER = """
    i=0; exec 3>{drive}/count
    until [ -e {stop} ]; do i=$((i+1)); echo $i; echo $i >&3; sleep 0.005; done; exit 7
"""


@contextmanager
def hammered(daemon):
    """Calls all the time, on new connections and on a kept one. Every call must succeed."""
    done = threading.Event()

    def call(headers):
        connection, count = HTTPConnection("127.0.0.1", daemon.port, timeout=30), 0
        while not done.wait(0.002):
            connection.request("GET", "/health", headers=headers)
            count += json.load(connection.getresponse())["status"] == "ok"
        return count

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, it) for it in ({}, {"Connection": "close"})]
        try:
            yield
        finally:
            done.set()
        assert all(caller.result() > 0 for caller in callers)


def test_nothing_is_lost_in_two_upgrades(releases, token_flags, scratch, work):
    drive, stop = scratch / "drive", scratch / "stop"
    flags = (*token_flags, "--grpc-port", 0, "--upgrade-base-url", releases.url)
    startup = ("-c", f"echo ran | tee -a {work}/startup")
    options = {"token": "secret", "cwd": work, "env": {"BL_METADATA_PATH": scratch / "metadata"}}
    with serve(*flags, *startup, prefix=("prlimit", "--nofile=500:"), **options) as daemon:
        (scratch / "token").unlink()
        (scratch / "metadata").write_text('{"environment": {"RELOADED": "yes"}}')
        ok(daemon.http.post("/environment/reload"))
        ok(daemon.http.post("/drives/mount", json={"driveName": "d", "mountPath": str(drive)}))
        daemon.start(COUNTER.format(drive=drive, stop=stop), name="counter")
        daemon.start("cat", name="reader", stdin=True)
        daemon.run("echo early; exit 3", name="early")
        inherited = daemon.sh("ulimit -n; ls /proc/self/fd; env | sort")
        with terminal(daemon, token="secret") as tty:
            tty.enter("kept=$((6*7)); echo set $kept", "set 42")

        with hammered(daemon), ThreadPoolExecutor() as pool:
            for count, version in enumerate(("v2.0.0", "latest"), 1):
                program = release(count)
                releases.publish(version, program)
                waiting = pool.submit(daemon.sh, "sleep 1; echo waited")
                last = upgrade(daemon, {"version": version} if count == 1 else None)
                assert (last["status"], last["step"]) == ("completed", "completed"), last
                assert (last["version"], last["bytesDownloaded"]) == (version, len(program))
                assert get(daemon, "/health")["upgradeCount"] == count
                assert Path(f"/proc/{daemon.process.pid}/exe").read_bytes() == program
                assert waiting.result() == "waited\n"
        assert upgrade(daemon)["step"] == "skipped"

        stop.touch()
        counter = daemon.get("/process/counter/wait")
        numbers = counter["stdout"].split()
        assert numbers == [str(n + 1) for n in range(len(numbers))] and len(numbers) > 20
        assert counter["exitCode"] == 7 and (drive / "count").read_text() == counter["stdout"]
        ok(daemon.http.delete(f"/drives/mount{drive}"))
        ok(daemon.http.post("/process/reader/stdin", content="late"))
        ok(daemon.http.delete("/process/reader/stdin"))
        assert daemon.get("/process/reader/wait")["stdout"] == "late"
        early = daemon.get("/process/early")
        assert (early["stdout"], early["exitCode"]) == ("early\n", 3)
        assert daemon.sh("ulimit -n; ls /proc/self/fd; env | sort") == inherited
        assert (work / "startup").read_text() == "ran\n" and daemon.log.count("ran\n") == 1
        with terminal(daemon, token="secret") as tty:
            tty.expect("set 42")
            tty.enter("echo still $kept", "still 42")
        assert get(daemon, "/process")["code"] == "UNAUTHENTICATED"
        with (
            grpc.insecure_channel(f"127.0.0.1:{daemon.grpc_port}") as channel,
            pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
        ):
            channel.unary_unary("/process.v1.ProcessService/Execute")(b"", timeout=10)
        states = ("ps", "-o", "stat=", "--ppid", daemon.process.pid)
        eventually(lambda: "Z" not in run(*states).stdout)


def test_the_working_directory_is_kept_by_its_name(releases, flags, work):
    (app := work / "app").mkdir()
    with serve(*flags, cwd=app) as daemon:
        daemon.sh(f"mv {app} {app}.old; mkdir {app}; echo new >{app}/f")
        assert upgrade(daemon, releases.publish("v2", release(2)))["status"] == "completed"
        assert daemon.sh("cat f") == daemon.get("/filesystem/f")["content"] == "new\n"


def test_the_tunnel_carries_on(network):
    before = network.routes()
    with network.serve() as daemon, release_server() as releases:
        ok(tunnel.configure(daemon, network.config))
        assert network.seen_as() == tunnel.INSIDE
        assert upgrade(daemon, releases.publish("v2", release(2)))["status"] == "completed"
        assert eventually(network.seen_as, 20) == tunnel.INSIDE
        ok(daemon.http.delete("/network/tunnel"))
        assert network.routes() == before


def test_a_bad_release_leaves_the_old_one_serving(releases, daemon):
    daemon.start("sleep 60", name="kept")
    other_program = Path("/bin/true").read_bytes()
    for request, step, cause in (
        ({"baseUrl": releases.url, "version": "v0"}, "download", "404"),
        (releases.publish("v1", b"x", "<html>"), "download", "holds no SHA-256"),
        (releases.publish("v2", b"x", "0" * 64), "download", "its .sha256 file says"),
        (releases.publish("v3", b"\x7fELF\0"), "validate", "failed its trial"),
        (releases.publish("v4", other_program), "validate", "did not come up"),
    ):
        request["baseUrl"] = request["baseUrl"].replace("//", "//user:hunter2@")
        last = upgrade(daemon, request)
        assert (last["status"], last["step"]) == ("failed", step) and cause in last["error"], last
        assert "hunter2" not in json.dumps(last) + daemon.log
    assert daemon.get("/health")["upgradeCount"] == 0
    assert daemon.get("/process/kept")["status"] == "running"


def test_a_release_that_cannot_take_over_gives_way_to_the_old_one(releases, daemon):
    # The trial passes, as it starts from an empty state; then this release misreads the real one.
    assert build().count(b"environment.json") >= 1
    program = build().replace(b"environment.json", b"processes/1.json")
    daemon.run("true")
    daemon.start("cat", name="kept", stdin=True)
    with hammered(daemon):
        last = upgrade(daemon, releases.publish("v2", program))
    assert (last["status"], last["step"]) == ("failed", "replace"), last
    assert "could not take over" in last["error"]
    assert os.path.samefile(f"/proc/{daemon.process.pid}/exe", SANDKEEP)
    ok(daemon.http.post("/process/kept/stdin", content="still open"))


def test_a_write_that_does_not_end_is_not_cut_off(releases, flags, work):
    with serve(*flags, "--shutdown-timeout", "100ms") as daemon:
        with half_sent(daemon, "/v1/files/slow", b"x" * (4 << 20)) as client:
            last = upgrade(daemon, releases.publish("v2", release(2)))
            assert "still writing" in last["error"]
            client.sendall(b"x" * (99999999 - (4 << 20)))
            assert client.recv(10) == b"HTTP/1.1 2"
        assert (work / "slow").stat().st_size == 99999999


def test_a_failed_upgrade_gives_no_grpc_id_twice(releases, flags):
    with serve(*flags, "--grpc-port", 0, "--shutdown-timeout", "100ms") as daemon:

        def new_id():
            call = process_service(daemon).Start(pb.StartRequest(config=shell("true")), timeout=60)
            return next(call).init.process_id

        assert new_id() == 1
        with half_sent(daemon, "/v1/files/slow", b"x" * (4 << 20)):
            assert "still writing" in upgrade(daemon, releases.publish("v2", release(2)))["error"]
        assert new_id() == 2


def test_requests_that_are_refused(releases, daemon, scratch):
    def ask(**request):
        return daemon.http.post("/upgrade", json=request)

    refused(ask(), 400, "baseUrl is required")
    for url in ("http://releases.invalid", "file:///bin", "nonsense"):
        refused(ask(baseUrl=url), 400, "baseUrl")
    for version in ("..", "../x", "a?b"):
        refused(ask(baseUrl=releases.url, version=version), 400, "version")
    releases.open.clear()
    ok(ask(baseUrl=releases.url))
    refused(ask(baseUrl=releases.url), 409, "in progress")
    releases.open.set()
    with serve("--user", "nobody", "--upload-dir", scratch / "other") as tokenless:
        refused(tokenless.http.post("/upgrade", json={"baseUrl": releases.url}), 403, "token")


def test_an_upgraded_sandbox_still_freezes(releases, site, image, s3):
    with site.run(image) as box, proxy(s3.port) as slow:
        daemon, key, request = box.daemon, s3.new_key(), releases.publish("v2", release(2))
        ok(daemon.http.post("/drives/mount", json={"driveName": "d", "mountPath": "/mnt/d"}))
        daemon.start("exec 3>/held 4>/mnt/d/file; echo kept >&4; sleep 60", name="holder")

        sent = threading.Event()
        slow.rule = lambda exchange: sent.wait(60) and None
        live = {"url": s3.through(slow.port).put_url(s3.new_key()), "live": True, "async": True}
        ok(daemon.http.post("/archive/export", json=live))
        refused(daemon.http.post("/upgrade", json=request), 409, "an export or a restore")
        sent.set()
        eventually(lambda: daemon.get("/archive/status")["export"]["state"] == "succeeded", 30)
        eventually(lambda: daemon.http.post("/upgrade", json=request).is_success)
        assert outcome(daemon)["status"] == "completed"

        servers = run("pgrep", "-f", "sandkeep drive mount").stdout
        ok(daemon.http.post("/archive/export", json={"url": s3.put_url(key)}))
        assert daemon.get("/archive/status")["readOnlyRoot"]
        assert daemon.get("/process/holder")["status"] == "stopped"
        assert run("pgrep", "-f", "sandkeep drive mount").stdout == servers
        assert (box.root / "mnt/d/file").read_text() == "kept\n"
        with tarfile.open(fileobj=BytesIO(s3.read(key))) as archive:
            assert "held" in archive.getnames() and len(s3.read(key)) < 1 << 20
        refused(daemon.http.post("/upgrade", json=request), 503, "quiesced")


def test_the_installed_program_stays_out_of_archives_and_returns_after_a_crash(
    releases, site, image
):
    box = site.box(image)
    run(*box.prefix, "/bin/cp", "/run/sandkeep-binary", "/bin/sandkeep")
    inside = {"prefix": box.prefix, "binary": "/bin/sandkeep"}
    with serve("--runtime-dir", "/run/state", **inside) as daemon:
        daemon.start("touch /made; sleep 60", name="kept")
        assert upgrade(daemon, releases.publish("v2", release(2)))["status"] == "completed"
        changes = ok(daemon.http.post("/archive/export", json={"dryRun": True}))["changes"]
        paths = [change["path"] for change in changes]
        assert "made" in paths and "bin/sandkeep" not in paths
        daemon.crash()
    with serve("--runtime-dir", "/run/state", **inside) as daemon:
        assert "installed program serves again" in outcome(daemon)["error"]
        ok(daemon.http.delete("/process/kept/kill"))

"""What a freeze means for every protocol."""

import re

import pytest

from harness import eventually
from harness.daemon import half_sent, ok, refused
from harness.overlay import pack
from harness.sandboxd import fails, pb, process_service, shell


@pytest.fixture
def daemon(site):
    with site.box(pack(site.tree(busybox=True))).serve("--grpc-port", 0) as daemon:
        yield daemon


def freeze(daemon, s3):
    ok(daemon.http.post("/archive/export", json={"url": s3.put_url(s3.new_key())}))
    assert daemon.get("/archive/status")["readOnlyRoot"]


def test_every_writing_call_is_refused(daemon, s3):
    ok(daemon.http.put("/v1/files/f", content=b"kept"))
    daemon.start("sleep 900", name="x", stdin=True)
    freeze(daemon, s3)

    writes = [
        (method, re.sub(r"\{\w+\}", "x", path))
        for path, methods in daemon.get("/openapi.json")["paths"].items()
        for method in methods
        if method not in ("get", "head")
        and not path.startswith(("/archive/", "/environment/"))
        and not (method == "delete" and path.startswith("/process/"))
    ]
    assert len(writes) >= 16
    for method, path in writes:
        reply = daemon.http.request(method, path, json={"command": "true"})
        refused(reply, 503, "/archive/status")
        assert reply.json()["status"]["state"] == "quiesced"
    service = process_service(daemon)
    for call in (
        lambda: service.Execute(pb.ExecuteRequest(config=shell("true"))),
        lambda: service.ExecuteWithLimits(pb.ExecuteWithLimitsRequest(config=shell("true"))),
        lambda: next(service.Start(pb.StartRequest(config=shell("true")))),
        lambda: service.WriteStdin(pb.WriteStdinRequest(process_id=1, input=b"x")),
    ):
        with fails("UNAVAILABLE", "sandbox is quiesced"):
            call()

    assert daemon.http.get("/v1/files/f").text == "kept"
    assert daemon.get("/filesystem-content-search//workspace", query="kept")["total"] == 1
    ok(daemon.http.delete("/process/x/kill"))
    ok(daemon.http.post("/archive/resume"))
    assert daemon.sh("cat /workspace/f") == "kept"


def test_a_freeze_ends_uploads_and_streams_that_are_under_way(daemon, s3):
    daemon.sh("mkdir /dev/pts; mount -t devpts devpts /dev/pts; ln -s pts/ptmx /dev/ptmx")
    service = process_service(daemon)
    script = shell("setsid sleep 900 3>>log & echo up; wait")
    calls = [service.Start(pb.StartRequest(config=script, pty=pty)) for pty in (None, {})]
    assert all(next(call).init and next(call).stdout for call in calls)
    with half_sent(daemon, "/v1/files/sub/f", b"start") as upload:
        eventually(lambda: daemon.http.head("/v1/files/sub").is_success)
        freeze(daemon, s3)
        assert b" 503 " in upload.recv(4096)
    assert daemon.get("/v1/files/sub")["entries"] == []
    assert [list(call)[-1].exit.exit_code for call in calls] == [-1, -1]

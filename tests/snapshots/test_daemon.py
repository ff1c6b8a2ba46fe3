"""The /archive routes, in the layout of a microVM: an EROFS device, and the upper layer hidden."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from harness import SANDKEEP, background, eventually, free_port, is_listening, run, sandkeep
from harness.daemon import ok, refused, serve
from harness.overlay import pack
from harness.s3 import minio
from harness.trees import assert_same, read_tree
from snapshots.archive_api import DENIED, export, is_writable, running_in, settled, status


@contextmanager
def held(faulty, when=lambda exchange: True):
    """Keeps requests waiting at the proxy for the length of the block."""
    release = threading.Event()
    faulty.rule = lambda exchange: when(exchange) and release.wait(60)
    try:
        yield
    finally:
        release.set()


@pytest.fixture
def box(site, image):
    return site.box(image)


@pytest.fixture
def daemon(box):
    with box.serve() as daemon:
        yield daemon


@pytest.fixture
def saved(site, image, s3):
    """The key of an archive with a process that counts its own starts."""
    key = s3.new_key()
    with site.box(image).serve() as daemon:
        daemon.sh("head -c 5000000 /dev/urandom >/data; rm -r /app/old")
        daemon.start("echo start >>/starts; exec sleep 99", name="worker")
        eventually(lambda: daemon.run("cat /starts")["stdout"])
        ok(export(daemon, url=s3.put_url(key)))
    return key


@pytest.mark.parametrize("multipart", [False, True])
def test_a_sandbox_moves_with_its_server_over_a_bad_network(site, image, s3, faulty, multipart):
    def every_other_request_fails(exchange):
        turn = sum(it.path == exchange.path for it in faulty.seen)
        exchange.answer = (500, b"") if turn == 1 else None
        exchange.drop = "before" if turn == 2 else ""

    first, key, port = site.box(image), s3.new_key(), free_port()
    store = s3.through(faulty.port)
    destination = (
        {"multipart": store.multipart(key, 9)} if multipart else {"url": store.put_url(key)}
    )
    faulty.rule = every_other_request_fails
    with first.serve() as daemon:
        daemon.sh("mkdir /srv; head -c 12000000 /dev/urandom >/srv/blob; rm -r /app/old")
        command = f'echo "$WORD" >word; exec httpd -f -p 127.0.0.1:{port}'
        server = daemon.start(command, name="web", workingDir="/srv", env={"WORD": "hello"})
        eventually(lambda: is_listening(port))
        expected = ok(export(daemon, dryRun=True))
        result = ok(export(daemon, **destination))
        assert result["uploaded"] and result["stoppedProcesses"] == [server["pid"]]
        assert result["size"] == len(s3.read(key)) == expected["size"]
        assert not is_listening(port)

    second = site.box(image)
    with second.serve(env={"BL_ARCHIVE_IMPORT_URL": store.get_url(key)}) as daemon:
        assert settled(daemon, "restore")["restore"]["state"] == "succeeded"
        eventually(lambda: is_listening(port))
        assert httpx.get(f"http://127.0.0.1:{port}/word").text == "hello\n"
        relaunched = daemon.get("/process/web")
        assert (relaunched["status"], relaunched["workingDir"]) == ("running", "/srv")
        assert "Signature" not in daemon.log + daemon.sh("env")
        before, after = read_tree(first.overlay.root), read_tree(second.overlay.root)
        assert_same(before | {"srv/word": after["srv/word"]}, after)


def test_a_dry_run_lists_the_changes_and_stops_nothing(daemon):
    daemon.sh("echo more >>/app/config; rm -r /app/old; touch /app/new /app/skipped")
    daemon.start("sleep 99", name="worker")
    result = ok(export(daemon, dryRun=True, excludes=["/app/skipped"], saveProcesses=False))
    assert [tuple(change.values()) for change in result["changes"]] == [
        ("app", "modified", 0),
        ("app/config", "modified", 9),
        ("app/new", "added", 0),
        ("app/old", "deleted", 0),
    ]
    assert not result["uploaded"] and not result["manifest"]["processes"]
    assert status(daemon)["state"] == "active"
    assert daemon.get("/process/worker")["status"] == "running"


def test_the_image_can_be_named(box, daemon):
    daemon.sh(
        f"touch /new; mkdir /run/lower /run/empty; mount -r -t erofs {box.overlay.device} /run/lower"
    )
    for option in ({"imageDevice": box.overlay.device}, {"imageMountPoint": "/run/lower"}):
        manifest = ok(export(daemon, dryRun=True, **option))["manifest"]
        assert manifest["added"] == 1 and manifest["sandkeep"]["image"].startswith("erofs:")
    refused(export(daemon, dryRun=True, imageMountPoint="/run/empty"), 400, "is not the image")
    refused(export(daemon, dryRun=True, imageDevice="/dev/absent"), 400, "/dev/absent")


def test_the_freeze_and_its_states(box, daemon, s3, faulty):
    daemon.sh(
        "setsid sleep 999 3>>/log & cp /bin/busybox /sleep; /sleep 998 & sleep 0.1; rm /sleep"
    )
    daemon.start("trap '' TERM; while :; do echo >>/log; sleep 0.01; done", name="stubborn")
    key = s3.new_key()
    with held(faulty):
        url = s3.through(faulty.port).put_url(key)
        started = export(daemon, url=url, stopTimeoutSeconds=1, **{"async": True})
        assert (started.status_code, started.json()["state"]) == (202, "running")
        eventually(lambda: status(daemon)["state"] == "quiescing")
        eventually(lambda: faulty.seen)
        now = status(daemon)
        assert (now["state"], now["readOnlyRoot"]) == ("quiesced", True) and now["since"]
        assert now["export"]["size"] > 0 and not now["export"]["uploaded"]
        refused(export(daemon, url=url), 409)
        refused(daemon.http.post("/archive/resume"), 409)
    assert settled(daemon, "export")["export"]["uploaded"]
    assert not is_writable(box)
    assert run("touch", box.overlay.root, check=False).returncode, "another namespace can write"
    late = daemon.http.post("/process", json={"command": "true"})
    refused(late, 503, "sandbox is quiesced (archive export)")
    assert late.json()["status"]["state"] == "quiesced"

    ok(export(daemon, url=s3.put_url(again := s3.new_key())))
    assert running_in(s3.read(key)) == running_in(s3.read(again)) == ["stubborn"]
    assert ok(daemon.http.post("/archive/resume"))["state"] == "active"
    daemon.sh("touch /writable")
    assert daemon.get("/process/stubborn")["status"] != "running"
    ok(export(daemon, url=s3.put_url(again)))
    assert running_in(s3.read(again)) == []


def test_a_writer_outside_the_workload_is_named_or_fails_the_export(box, daemon, s3):
    daemon.sh("head -c 30000000 /dev/zero >/held")
    with background(
        *box.prefix, "/bin/sh", "-c", "exec 3>>/held; : >/run/open; exec sleep 99"
    ) as holder:
        eventually(lambda: daemon.run("test -e /run/open")["exitCode"] == 0)
        ok(export(daemon, url=s3.put_url(s3.new_key())))
        now = status(daemon)
        assert not now["readOnlyRoot"]
        assert (
            f"process {holder.pid} (" in now["reason"] and "/held open for writing" in now["reason"]
        )
        ok(daemon.http.post("/archive/resume"))
    with background(*box.prefix, "/bin/sh", "-c", "exec 3>>/held; while :; do echo >&3; done"):
        eventually(lambda: (box.overlay.root / "held").stat().st_size > 30000000)
        refused(export(daemon, url=s3.put_url(key := s3.new_key())), 500, "held changed while")
    assert not s3.has(key) and status(daemon)["state"] == "active"


def test_a_holder_in_another_namespace_leaves_this_one_read_only(box, daemon, s3):
    with (box.overlay.root / "held").open("w"):
        ok(export(daemon, url=s3.put_url(s3.new_key())))
        assert status(daemon)["readOnlyRoot"] and not is_writable(box)
        ok(daemon.http.post("/archive/resume"))
        assert is_writable(box)


def test_a_failed_export_thaws_and_the_next_one_still_has_the_workload(box, daemon, s3, faulty):
    daemon.start("sleep 99", name="worker")
    key = s3.new_key()
    upload = s3.through(faulty.port).multipart(key, 2)
    faulty.rule = lambda it: it.method == "POST" and setattr(it, "answer", (200, DENIED[1]))
    refused(export(daemon, multipart=upload), 500, "AccessDenied")
    now = status(daemon)
    assert (now["state"], now["export"]["state"], now["export"]["uploaded"]) == (
        "active",
        "failed",
        False,
    )
    assert "Signature" not in json.dumps(now) + daemon.log
    assert is_writable(box) and not s3.open_uploads(key)
    ok(export(daemon, url=s3.put_url(key)))
    assert running_in(s3.read(key)) == ["worker"]


def test_what_cannot_work_is_refused_before_the_workload_stops(daemon, s3):
    daemon.sh("head -c 11000000 /dev/zero >/data")
    daemon.start("sleep 99", name="worker")
    key = s3.new_key()
    url, upload = s3.put_url(key), s3.multipart(key, 2)
    for request, cause in [
        ({}, "url is required"),
        ({"url": "/etc/passwd"}, "must be an https://"),
        ({"url": url, "headers": {"a b": "c"}}, "invalid name or value"),
        ({"url": url, "excludes": ["../x"]}, "cannot exclude"),
        ({"url": url, "stopTimeoutSeconds": -1}, "stopTimeoutSeconds"),
        ({"url": url.replace("X-Amz-Date=2", "X-Amz-Date=1")}, "has expired"),
        ({"url": url.replace("Amz-Date=2", "Amz-Date=1").replace("Amz", "Goog")}, "has expired"),
        ({"multipart": upload, "async": True}, "needs 3 parts"),
        ({"multipart": upload | {"partSize": 1000}}, "5 MiB"),
        ({"multipart": upload | {"completeUrl": ""}}, "completeUrl"),
    ]:
        refused(export(daemon, **request), 400, cause)
    assert daemon.get("/process/worker")["status"] == "running"


def test_urls_of_signature_version_2_take_a_multipart_upload(daemon, s3):
    upload = replace(s3, signature="s3").multipart(key := s3.new_key(), 1)
    assert "&Signature=" in upload["completeUrl"]
    assert ok(export(daemon, multipart=upload))["size"] == len(s3.read(key))


def test_the_daemon_of_run_trusts_the_hosts_authorities(site, image):
    home = site.directory("minio")
    with minio(home, tls=True) as s3:
        env = s3.env | {"AWS_CA_BUNDLE": home / "certs/public.crt"}
        with site.run(image, env=env) as sandbox:
            assert ok(export(sandbox.daemon, url=s3.put_url("a")))["uploaded"]


def test_a_checkpoint_stays_within_the_containers_memory(box, s3):
    def limit(cache_mib):
        """Both versions of cgroups say that all of 64 MiB is in use."""
        script = f"""mkdir -p /sys/fs/cgroup; mount -t tmpfs limits /sys/fs/cgroup; cd /sys/fs/cgroup
            mkdir memory; echo {64 << 20} | tee memory.max memory.current \
                memory/memory.limit_in_bytes memory/memory.usage_in_bytes
            echo inactive_file {cache_mib << 20} >memory.stat
            echo total_inactive_file {cache_mib << 20} >memory/memory.stat"""
        run(*box.prefix, "/bin/sh", "-ec", "mount -t tmpfs sys /sys; " + script)

    with box.serve() as daemon:
        daemon.sh("head -c 11000000 /dev/zero >/data")
        request = {"url": s3.put_url(s3.new_key()), "live": True}
        limit(cache_mib=8)
        assert "half of the free memory" in export(daemon, **request).text
        limit(cache_mib=40)
        assert ok(export(daemon, **request))["uploaded"]


def test_process_starts_race_with_an_export(daemon, s3):
    def start(number):
        if number == 100:
            return ok(export(daemon, url=s3.put_url(key)))
        request = {"command": "exec sleep 765", "name": f"p{number}"}
        return daemon.http.post("/process", json=request).status_code

    key = s3.new_key()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(start, range(501)))
    assert replies.pop(100)["uploaded"] and set(replies) == {200, 503}
    assert len(running_in(s3.read(key))) == replies.count(200)
    assert status(daemon)["readOnlyRoot"]
    assert run("pgrep", "-fx", "sleep 765", check=False).returncode == 1


def test_a_daemon_that_restarts_while_frozen_knows_it(box, s3, faulty):
    key = s3.new_key()
    with box.serve() as daemon, held(faulty):
        daemon.start("sleep 99", name="worker")
        export(daemon, url=s3.through(faulty.port).put_url(s3.new_key()), **{"async": True})
        eventually(lambda: faulty.seen)
        daemon.crash()
    with box.serve() as daemon:
        now = status(daemon)
        assert (now["state"], now["readOnlyRoot"], now["export"]["state"]) == (
            "quiesced",
            True,
            "failed",
        )
        refused(daemon.http.post("/process", json={"command": "true"}), 503)
        ok(export(daemon, url=s3.put_url(key)))
        assert running_in(s3.read(key)) == ["worker"]
        ok(daemon.http.post("/archive/resume"))
        assert is_writable(box)


def test_the_restore_at_boot_shows_progress_and_happens_once(box, s3, faulty, saved):
    env = {"BL_ARCHIVE_IMPORT_URL": s3.through(faulty.port).get_url(saved)}
    late_blocks = held(faulty, lambda it: it.headers["range"].startswith("bytes=3"))
    late_blocks.__enter__()
    with box.serve("-c", "cp /data /seen-at-start", env=env) as daemon:
        now = eventually(lambda: (it := status(daemon))["restore"]["downloaded"] and it)
        assert (now["state"], now["restore"]["state"]) == ("restoring", "extracting")
        assert now["restore"]["downloaded"] < now["restore"]["size"] == len(s3.read(saved))
        assert daemon.get("/health")["status"] == "ok"
        refused(daemon.http.post("/process", json={"command": "true"}), 503, "restoring")
        refused(export(daemon, url=s3.put_url(saved)), 409)
        late_blocks.__exit__(None, None, None)
        done = settled(daemon, "restore")["restore"]
        assert (done["state"], done["deleted"], done["downloaded"]) == (
            "succeeded",
            1,
            done["size"],
        )
        eventually(lambda: daemon.run("cmp /data /seen-at-start")["exitCode"] == 0)
        daemon.sh("echo mine >/data")
        daemon.crash()
    with box.serve(env=env) as daemon:
        assert daemon.sh("cat /data /starts") == "mine\nstart\nstart\n"
    # Not even the loss of the daemon's own state brings the archive back.
    run(*box.prefix, "/bin/rm", "-r", "/run/state")
    with box.serve(env=env) as daemon:
        assert daemon.sh("cat /data") == "mine\n"


def test_a_half_restored_sandbox_stays_stopped_until_it_is_whole(box, s3, faulty, saved):
    env = {"BL_ARCHIVE_IMPORT_URL": s3.through(faulty.port).get_url(saved)}
    with (
        held(faulty, lambda it: it.headers["range"].startswith("bytes=3")),
        box.serve(env=env) as daemon,
    ):
        eventually(lambda: status(daemon)["restore"]["downloaded"])
        daemon.crash()
    with box.serve("-c", "touch /ran") as daemon:
        now = status(daemon)
        assert (now["state"], now["restore"]["state"]) == ("restoring", "failed")
        refused(export(daemon, url=s3.put_url(saved)), 409)
    faulty.rule = lambda it: setattr(it, "answer", DENIED)
    with box.serve("-c", "touch /ran", env=env) as daemon:
        now = settled(daemon, "restore")
        assert now["state"] == "restoring" and "AccessDenied" in now["restore"]["error"]
        assert daemon.get("/process") == [] and not (box.overlay.root / "ran").exists()
        ok(daemon.http.post("/archive/import", json={"url": s3.get_url(saved)}))
        assert daemon.get("/process/worker")["status"] == "running"
        eventually((box.overlay.root / "ran").exists)


def test_a_crash_during_an_import_does_not_bring_back_the_archive_of_the_boot(
    box, s3, faulty, saved
):
    env = {"BL_ARCHIVE_IMPORT_URL": s3.get_url(saved)}
    with (
        box.serve(env=env) as daemon,
        held(faulty, lambda it: it.headers["range"].startswith("bytes=3")),
    ):
        settled(daemon, "restore")
        request = {"url": s3.through(faulty.port).get_url(saved), "async": True}
        ok(daemon.http.post("/archive/import", json=request))
        eventually(lambda: status(daemon)["restore"]["downloaded"])
        daemon.crash()
    with box.serve(env=env) as daemon:
        assert settled(daemon, "restore")["restore"]["state"] == "failed"
        assert ok(daemon.http.post("/archive/resume"))["state"] == "active"


def test_import_replaces_the_workload_only_for_an_archive_that_fits(site, daemon, s3, saved):
    def restore(daemon, **request):
        return daemon.http.post("/archive/import", json=request)

    daemon.start("sleep 99", name="earlier")
    refused(restore(daemon), 400, "url is required")
    refused(restore(daemon, url=s3.get_url("absent")), 500, "NoSuchKey")
    assert status(daemon)["state"] == "active"
    assert daemon.get("/process/earlier")["status"] == "running"
    # An export leaves the root read-only.
    ok(export(daemon, url=s3.put_url(s3.new_key())))
    result = ok(restore(daemon, url=s3.get_url(saved), excludes=["data"]))
    assert (result["skipped"], result["failedRelaunches"]) == (["data"], [])
    assert daemon.get("/process/worker")["status"] == "running"

    with site.box(pack(site.tree(busybox=True))).serve() as other:
        refused(restore(other, url=s3.get_url(saved)), 400, "wrong image")
        request = {"ignoreImage": True, "relaunchProcesses": False, "async": True}
        assert restore(other, url=s3.get_url(saved), **request).status_code == 202
        assert settled(other, "restore")["state"] == "active"
        assert other.get("/process") == [] and other.sh("cat /starts") == "start\n"


def test_an_ordinary_host_is_never_frozen_or_restored(site, s3):
    root = site.tmpfs()
    run("cp", "-aT", site.tree(busybox=True), root)
    run("cp", SANDKEEP, root / "sandkeep")
    run("mount", "-t", "proc", "proc", root / "proc")
    run("cp", "-a", "/dev/null", root / "dev")
    with serve(prefix=("chroot", root), binary="/sandkeep") as daemon:
        daemon.start("sleep 99", name="worker")
        refused(export(daemon, url=s3.put_url(s3.new_key())), 400, "not an overlay")
        refused(
            daemon.http.post("/archive/import", json={"url": s3.get_url("a")}),
            400,
            "not an overlay",
        )
        assert daemon.get("/process/worker")["status"] == "running"


def test_a_tokenless_caller_cannot_export_what_the_workload_user_cannot_read(box):
    with box.serve("--user", "agent") as daemon:
        for route in ("export", "import", "resume"):
            refused(daemon.http.post(f"/archive/{route}", json={"dryRun": True}), 403, "token")


def test_an_export_under_run_stops_the_command_too(site, image, s3):
    command = ("--", "sh", "-c", "exec 3>>/log; while :; do echo >&3; done")
    with site.run(image, *command) as sandbox:
        eventually((sandbox.root / "log").exists)
        ok(export(sandbox.daemon, url=s3.put_url(key := s3.new_key())))
        assert status(sandbox.daemon)["readOnlyRoot"]
        assert "log" in sandkeep("inspect", s3.get_url(key), "--list").stdout

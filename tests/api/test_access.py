"""Tokens, web pages and the workload user."""

import re
from hashlib import sha256

import httpx
import pytest

from harness import SANDKEEP, sandkeep, sh
from harness.daemon import launch, ok, refused, serve
from harness.sandboxd import channel, fails, pb, process_service, shell

TOKEN = "correct-horse"
DIGEST = sha256(TOKEN.encode()).hexdigest()


@pytest.mark.parametrize("flag", ["--auth-token-file", "--auth-token-sha256"])
def test_every_route_but_health_needs_the_token(flags, scratch, flag):
    (scratch / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    value = scratch / "token" if flag.endswith("file") else DIGEST.upper()
    with (
        serve(*flags, flag, value, token=TOKEN) as daemon,
        httpx.Client(base_url=daemon.url) as stranger,
    ):
        routes = daemon.get("/openapi.json")["paths"] | {
            "/openapi.json": ["get"],
            "/unknown": ["options"],
        }
        for path, methods in routes.items():
            for method in methods:
                reply = stranger.request(method, re.sub(r"\{\w+\}", "x", path))
                assert reply.status_code == (200 if path.endswith("/health") else 401), path
        for wrong in ("Bearer", f"Bearer {TOKEN}x", f"Bearer {DIGEST}", TOKEN, f"Basic {TOKEN}"):
            reply = stranger.get("/process", headers={"Authorization": wrong})
            refused(reply, 401, "token")
            assert reply.headers["www-authenticate"] == 'Bearer realm="sandboxd"'
        ok(stranger.get("/process", headers={"X-Sandboxd-Token": TOKEN, "Host": "box.example"}))

        for method in (
            "process.v1.ProcessService/Execute",
            "watcher.v1.FileWatcherService/WatchDir",
            "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        ):
            with fails("UNAUTHENTICATED"):
                channel(daemon).unary_unary(f"/{method}")(b"")
        request = pb.ExecuteRequest(config=shell("env"))
        done = process_service(daemon).Execute(
            request, metadata=[("authorization", f"Bearer {TOKEN}")]
        )
        assert b"PATH=" in done.stdout and TOKEN not in done.stdout.decode() + daemon.log


def test_unusable_settings_are_fatal(scratch):
    (scratch / "empty").write_text(" \n")
    for arguments, cause in {
        ("--auth-token-file", scratch / "empty"): "holds no token",
        ("--auth-token-file", scratch / "nope"): "cannot read",
        ("--auth-token-sha256", "abc"): "64 hexadecimal",
        ("--auth-token-sha256", sha256(b"").hexdigest()): "empty token",
        ("--auth-token-sha256", DIGEST, "--auth-token-file", "x"): "cannot be used with",
        ("--allow-origin", "*"): "scheme and a host",
        ("--user", "no-such-user"): "no user",
        ("--user", "4294967295"): "no user",
        ("--user", "0:5"): "cannot be root",
        ("--user", "5:no-such-group"): "no group",
    }.items():
        failed = sandkeep("serve", "-p", 0, *arguments, check=False, timeout=20)
        assert failed.returncode != 0 and cause in failed.stderr


def test_only_a_token_opens_all_interfaces():
    # The tests' network namespace has no interface but loopback.
    for arguments, host in {(): "127.0.0.1", ("--auth-token-sha256", DIGEST): "0.0.0.0"}.items():
        with launch(SANDKEEP, "-p", 0, "--grpc-port", 0, *arguments) as daemon:
            assert re.findall(r"on (?:http://)?([\d.]+):", daemon.log) == [host, host]


def test_a_web_page_cannot_drive_a_tokenless_daemon(daemon):
    for headers in (
        {"Origin": "https://page.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"Host": "localhost.page.example"},
    ):
        for method in ("POST", "OPTIONS"):
            reply = daemon.http.request(
                method, "/process", content='{"command":"true"}', headers=headers
            )
            refused(reply, 403)
            assert "access-control-allow-origin" not in reply.headers
    for headers in ({"Origin": daemon.url}, {"Host": "localhost:1"}, {"Host": "[::1]:1"}):
        assert ok(daemon.http.get("/process", headers=headers)) == []


def test_origins_and_hosts_can_be_allowed_by_name():
    page = {"Origin": "https://app.example", "Host": "proxy.example:80"}
    with serve("--allow-origin", "https://app.example", "--allow-host", "proxy.example") as daemon:
        asked = daemon.http.options(
            "/process", headers=page | {"Access-Control-Request-Method": "POST"}
        )
        assert asked.headers["access-control-allow-methods"] == "POST"
        reply = daemon.http.get("/process", headers=page)
        assert (ok(reply), reply.headers["access-control-allow-origin"]) == ([], page["Origin"])
        refused(daemon.http.get("/process", headers={"Origin": "https://app.example.net"}), 403)


def test_children_inherit_no_credential(flags):
    names = [
        "MORPH_API_KEY",
        "RELACE_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "SANDKEEP_X",
    ]
    env = dict.fromkeys(names, "hush") | {"AWS_ACCESS_KEY_ID": "passed"}
    with serve(
        *flags, "--pass-env", "AWS_ACCESS_KEY_ID", "--metadata-env-prefix", "", env=env
    ) as daemon:
        seen = daemon.sh("env; cat /proc/$PPID/environ") + str(daemon.get("/v1/metadata"))
        assert "AWS_ACCESS_KEY_ID=passed" in seen and "hush" not in seen


@pytest.fixture
def agent(jail):
    """A tokenless daemon whose workload user is `agent`, and its root."""
    root, inside = jail
    sh(
        """mkdir -m 700 private; mkdir private/open; echo hush >private/open/f; echo hush >etc/shadow; chmod 600 etc/shadow
        echo team >etc/team; chown :50 etc/team; chmod 660 etc/team; ln -s /etc/shadow home/agent/link
        echo root >home/agent/roots; echo old >home/agent/shared; chmod 666 home/agent/shared""",
        root,
    )
    env = {"BL_SANDBOX_USER": "agent", "BL_SANDBOX_USER_ENABLED": "true", "MORPH_API_KEY": "hush"}
    with serve("--grpc-port", 0, "--root-dir", "/home/agent", env=env, **inside) as daemon:
        yield daemon, root


def test_commands_run_as_the_workload_user(agent):
    daemon, _ = agent
    script = "id; echo $HOME $USER $LOGNAME >/proc/self/fd/1; grep CapEff /proc/self/status"
    expected = (
        "uid=1000(agent) gid=1000(agent) groups=50(staff),1000(agent)\n"
        "/home/agent agent agent\nCapEff:\t0000000000000000\n"
    )
    assert daemon.sh(script) == expected
    assert (
        process_service(daemon).Execute(pb.ExecuteRequest(config=shell(script))).stdout.decode()
        == expected
    )
    refused(
        daemon.http.post("/process", json={"command": "cat f", "workingDir": "/private/open"}),
        422,
        "denied",
    )
    assert daemon.run("kill -0 $PPID || ls /run/sandkeep/*/")["exitCode"] != 0


def test_files_are_read_as_the_workload_user(agent):
    daemon, _ = agent
    pid = daemon.process.pid
    # Twice, since a mount's first read takes another path than the later ones.
    for _ in range(2):
        assert daemon.get("/filesystem//etc/team")["content"] == "team\n"
        for path in (
            "/etc/shadow",
            "~/link",
            "/private",
            "/private/open/f",
            "/proc/self/environ",
            "/proc/self/maps",
            "/proc/thread-self/environ",
            f"/proc/{pid}/task/{pid}/maps",
            f"/run/sandkeep/{daemon.port}",
        ):
            refused(daemon.http.get(f"/filesystem/{path}"), 422, "permission denied")
    refused(daemon.http.get("/filesystem//proc/self/fd/2"), 422)
    assert "x-file-type" not in daemon.http.head("/filesystem//private/open").headers
    assert daemon.get("/filesystem-content-search//", query="hush", excludeDirs="bin")["total"] == 0
    assert daemon.get("/filesystem-find//", patterns="f")["total"] == 0
    assert daemon.get("/filesystem-search//", query="private/open")["total"] == 0
    assert "hush" not in str(daemon.get("/filesystem/tree/etc", recursive=True, content=True))
    refused(daemon.http.get("/watch/filesystem//private"), 422, "denied")
    refused(
        daemon.http.post(
            "/filesystem-copy", json={"source": "/etc/shadow", "destination": "/tmp/s"}
        ),
        422,
        "denied",
    )


def test_files_are_written_as_the_workload_user(agent):
    daemon, root = agent

    def in_parts(path):
        upload = ok(daemon.http.post(f"/filesystem-multipart/initiate/{path}"))["uploadId"]
        part = ok(
            daemon.http.put(
                f"/filesystem-multipart/{upload}/part?partNumber=1", files={"file": b"new"}
            )
        )
        return daemon.http.post(f"/filesystem-multipart/{upload}/complete", json={"parts": [part]})

    def whole(path):
        return daemon.http.put(
            f"/filesystem/{path}", json={"content": "new", "permissions": "4755"}
        )

    for write in (whole, in_parts):
        for path in ("/etc/new", "/etc/passwd", "~/link", "~/roots", "/new/dir"):
            refused(write(path), 422, "permission denied")
        for path in (f"~/{write.__name__}/f", "~/shared", "/etc/team"):
            ok(write(path))
    ok(daemon.http.put("/v1/files/raw", content=b"new"))
    refused(daemon.http.put("/v1/files/roots?mode=0777", content=b"new"), 403)
    refused(daemon.http.delete("/filesystem//etc/passwd"), 422, "denied")
    owners = sh(
        "stat -c %u:%g whole whole/f in_parts/f raw shared ../../etc/team", root / "home/agent"
    )
    assert owners.split() == ["1000:1000"] * 4 + ["0:0", "0:50"]
    assert sh("cat etc/team home/agent/shared home/agent/roots; ls -A tmp", root) == "newnewroot\n"


def test_it_serves_without_root(jail):
    root, _ = jail
    (root / "dev/shm").mkdir()
    (root / "dev/shm").chmod(0o1777)
    unprivileged = ("chroot", "--userspec=1000:1000", root)
    with serve("--root-dir", "/home/agent", prefix=unprivileged, binary="/bin/sandkeep") as daemon:
        ok(daemon.http.put("/v1/files/f", content=b"hi"))
        ok(daemon.http.post("/filesystem-multipart/initiate//tmp/f"))
        assert daemon.sh("cat /home/agent/f; id -u") == "hi1000\n"


def test_a_new_root_directory_is_within_the_users_reach_whatever_the_umask(jail):
    _, options = jail
    options["prefix"] = ("sh", "-c", 'umask 077; exec "$@"', "sh", *options["prefix"])
    with serve("--user", "agent", "--root-dir", "/srv/work", **options) as daemon:
        ok(daemon.http.put("/v1/files/f", content=b"written"))
        assert daemon.sh("cat /srv/work/f") == "written"

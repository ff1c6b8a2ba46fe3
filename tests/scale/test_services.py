"""The file and process services on large inputs, and under a long mixed load."""

import json
import os
import re
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median

import httpx
import pytest

from harness import eventually, mounted, run, sh
from harness.daemon import half_sent, ok, peak_memory, serve
from harness.overlay import pack
from harness.sandboxd import channel, pb, process_pb2_grpc, shell
from harness.terminal import terminal

GIB = 1 << 30
EVERYTHING = {"maxResults": 0, "excludeDirs": ""}


@pytest.fixture
def daemon(scratch, work):
    flags = ("--root-dir", work, "--runtime-dir", scratch / "runtime")
    with serve(*flags, cwd=work, prefix=("prlimit", "--nofile=1024:")) as daemon:
        yield daemon


def open_stream(daemon, target):
    client = socket.create_connection(("127.0.0.1", daemon.port), timeout=60)
    client.sendall(f"GET {target} HTTP/1.0\r\n\r\n".encode())
    return client


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def private_mib(pid):
    return int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def keepers(scratch):
    return run("pgrep", "-f", f"keep {scratch}", check=False).stdout.split()


def test_1000_processes_with_200_log_readers(daemon, scratch, work):
    os.mkfifo(work / "go")
    idle = descriptors(daemon.process.pid)
    with open(work / "go", "r+b", 0) as go, ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def start(number):
            script = f"echo {number} $(ulimit -n); read line <go; seq 1000; exit {number % 256}"
            return daemon.start(script, name=f"p{number}", env={"PATH": os.defpath})

        assert {it["status"] for it in pool.map(start, range(1000))} == {"running"}
        # Half of the readers share one process.
        followed = [*range(0, 1000, 10), *[7] * 100]
        readers = [
            stack.enter_context(open_stream(daemon, f"/process/p{number}/logs/stream"))
            for number in followed
        ]
        assert [it["status"] for it in daemon.get("/process")] == ["running"] * 1000
        assert descriptors(daemon.process.pid) > 1024
        # The shell reads a byte at a time, so each takes one empty line.
        go.write(b"\n" * 1000)
        for number, reader in zip(followed, readers, strict=True):
            body = reader.makefile().read().partition("\n\n")[2]
            lines = [f"{number} 1024", *range(1, 1001)]
            assert body == "".join(f"stdout:{line}\n" for line in lines)
        eventually(lambda: "sandkeep_processes_running 0" in daemon.http.get("/metrics").text, 60)
    codes = {it["name"]: it["exitCode"] for it in daemon.get("/process")}
    assert codes == {f"p{number}": number % 256 for number in range(1000)}
    eventually(lambda: len(keepers(scratch)) <= 4 and descriptors(daemon.process.pid) < idle + 12)
    assert peak_memory(daemon) < 96 << 20


@pytest.mark.scale
def test_past_1000_finished_processes_the_first_to_end_is_forgotten(daemon):
    daemon.start("exec sleep 999", name="running")
    for number in range(1005):
        daemon.run("true", name=f"p{number}")
    names = {it["name"] for it in daemon.get("/process")}
    assert names >= {"running", *(f"p{number}" for number in range(5, 1005))}
    assert not names & {"p0", "p1", "p2"}


def test_a_shutdown_ends_1000_processes_and_their_descendants(daemon, scratch):
    for number in range(1000):
        daemon.start("trap '' TERM; " * (number % 2) + "setsid sleep 987 & sleep 987")
    eventually(lambda: run("pgrep", "-cxf", "sleep 987").stdout == "2000\n", 60)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0 and "outlived" not in daemon.log
    assert not run("pgrep", "-xf", "sleep 987", check=False).stdout
    eventually(lambda: not keepers(scratch))


def test_past_the_hard_limit_on_descriptors_a_start_is_refused(scratch):
    with serve("--runtime-dir", scratch / "state", prefix=("prlimit", "--nofile=100")) as daemon:
        started = []
        while (reply := daemon.http.post("/process", json={"command": "sleep 900"})).is_success:
            started.append(reply.json()["pid"])
        assert "Too many open files" in reply.json()["error"] and 50 < len(started) < 100
        for pid in started:
            ok(daemon.http.delete(f"/process/{pid}/kill"))
        assert daemon.sh("echo again") == "again\n"


def test_2000_nested_directories(daemon, work):
    deep = "d/" * 2000 + "f"
    ok(daemon.http.put("/filesystem/a", json={"isDirectory": True}))
    with daemon.http.stream("GET", "/watch/filesystem/a/**") as watch:
        ok(daemon.http.put(f"/v1/files/a/{deep}", content="needle"))
        assert any(json.loads(line)["name"] == "f" for line in watch.iter_lines())
    assert daemon.get(f"/filesystem/a/{deep}")["content"] == "needle"
    ok(daemon.http.post("/filesystem-copy", json={"source": "a", "destination": "b"}))
    ok(daemon.http.post("/v1/files/b:move?destination=c"))
    for route, query in (("find", ""), ("search", "f"), ("content-search", "needle")):
        found = daemon.get(f"/filesystem-{route}/c", query=query)["matches"]
        assert [it["path"] for it in found] == [deep]
    tree = daemon.get(f"/filesystem/tree{work}/c", recursive="true", content="true")
    assert (len(tree["subdirectories"]), tree["files"][0]["content"]) == (2000, "needle")
    ok(daemon.http.delete("/filesystem/a?recursive=true"))
    ok(daemon.http.delete("/v1/files/c?recursive=true"))
    assert os.listdir(work) == []


@pytest.mark.scale
def test_a_directory_of_200000_entries(daemon, work):
    sh("mkdir a; seq 200000 | split -l1 -a6 -d - a/", work)
    names = [f"{number:06}" for number in range(200_000)]
    assert [it["name"] for it in daemon.get("/filesystem/a")["files"]] == names
    assert [it["name"] for it in daemon.get("/v1/files/a")["entries"]] == names
    ok(daemon.http.post("/v1/files/a:copy?destination=b"))
    assert [it["path"] for it in daemon.get("/filesystem-find/b", **EVERYTHING)["matches"]] == names
    assert daemon.get("/filesystem-search/b", query="123456")["matches"][0]["path"] == "123456"
    found = daemon.get("/filesystem-content-search/b", query="99999", **EVERYTHING)["matches"]
    assert [it["path"] for it in found] == ["099998", "199998"]
    too_many = daemon.http.get(f"/filesystem/tree{work}/a?recursive=true&maxFiles=100000")
    assert "maxFiles limit exceeded" in too_many.json()["error"]
    ok(daemon.http.delete("/filesystem/a?recursive=true"))
    ok(daemon.http.delete("/v1/files/b?recursive=true"))
    assert os.listdir(work) == [] and peak_memory(daemon) < 192 << 20
    eventually(lambda: private_mib(daemon.process.pid) < 16, 30)


def make_sparse(path):
    with open(path, "wb") as file:
        for offset in (GIB + 1, 5 * GIB - 3):
            os.pwrite(file.fileno(), b"\nneedle\n", offset)
        file.truncate(9 * GIB)


def test_a_sparse_file_of_9_gib_stays_sparse(daemon, work):
    with (
        mounted(work / "a", "-t", "tmpfs", "-o", "size=8m", "small") as one,
        mounted(work / "b", "-t", "tmpfs", "-o", "size=8m", "small") as other,
    ):
        make_sparse(one / "file")
        sh("echo old >merged; yes | head -c 1M >linked || :; ln linked link", one)
        for name in ("copy", "merged", "linked"):
            request = {"source": "a/file", "destination": f"a/{name}"}
            ok(daemon.http.post("/filesystem-copy", json=request))
        ok(daemon.http.post("/v1/files/a/copy:move?destination=b/moved"))
        for path in ("a/merged", "a/link", "b/moved"):
            ok(daemon.http.put(f"/v1/files/{path}?append=true", content="end"))
            for offset, data in ((0, bytes(9)), (5 * GIB - 2, b"needle"), (9 * GIB - 1, b"\0end")):
                wanted = {"Range": f"bytes={offset}-{offset + len(data) - 1}"}
                assert daemon.http.get(f"/v1/files/{path}", headers=wanted).content == data
        assert [it["size"] for it in daemon.get("/filesystem/b")["files"]] == [9 * GIB + 3]
        assert (other / "moved").stat().st_blocks < 100


@pytest.mark.scale
@pytest.mark.timeout(900)
def test_9_gib_go_down_and_up_in_constant_memory(daemon, work):
    make_sparse(work / "file")
    found = daemon.get("/filesystem-content-search/", query="needle")["matches"]
    assert [(it["line"], it["text"]) for it in found] == [(2, "needle"), (4, "needle")]
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as image:
        run("mkfs.ext4", "-qF", "-O^has_journal", image.name, "10G")
        with mounted(work / "disk", "-o", "loop", image.name):
            for upload, download in (
                (f"-T file {daemon.url}/v1/files/disk/up", "filesystem/disk/up?download=true"),
                (f"-XPUT -F file=@file {daemon.url}/filesystem/disk/up", "v1/files/disk/up"),
            ):
                sh(f"curl -sSf {upload}", work, timeout=400)
                sh(f"curl -sSf {daemon.url}/{download} | cmp - file", work, timeout=400)
                ok(daemon.http.delete("/filesystem/disk/up"))
    assert peak_memory(daemon) < 96 << 20


class Load:
    """Each `use_` method is one round of one kind of client, and checks what it gets."""

    def __init__(self, daemon, grpc, s3):
        self.daemon, self.grpc, self.s3, self.key = daemon, grpc, s3, s3.new_key()

    def use_files(self, n):
        daemon, data = self.daemon, f"needle {n}\n" * (1 + n % 20_000)
        ok(daemon.http.put(f"/v1/files/files/{n % 50}", content=data))
        request = {"source": f"files/{n % 50}", "destination": "files/copy"}
        ok(daemon.http.post("/filesystem-copy", json=request))
        assert daemon.get("/filesystem/files/copy")["content"] == data
        ok(daemon.http.delete("/filesystem/files/copy"))

    def use_the_drive(self, n):
        ok(self.daemon.http.put(f"/filesystem//mnt/d/{n % 50}", files={"file": str(n) * 9999}))
        assert self.daemon.sh(f"head -c {len(str(n))} /mnt/d/{n % 50}") == str(n)

    def use_processes(self, n):
        assert self.daemon.sh(f"echo {n}") == f"{n}\n"
        pid = self.daemon.start("seq 300; cat", stdin=True)["pid"]
        ok(self.daemon.http.post(f"/process/{pid}/stdin", content="last\n"))
        ok(self.daemon.http.delete(f"/process/{pid}/stdin"))
        assert self.daemon.http.get(f"/process/{pid}/logs/stream").text.endswith("stdout:last\n")

    def use_a_watch(self, n):
        with self.daemon.http.stream("GET", "/watch/filesystem/watched/**") as watch:
            ok(self.daemon.http.put(f"/v1/files/watched/{n}/file", content="x"))
            assert any('"file"' in line for line in watch.iter_lines())
        ok(self.daemon.http.delete(f"/v1/files/watched/{n}?recursive=true"))

    def use_searches(self, n):
        for route, query in (("find", ""), ("search", "a"), ("content-search", str(n % 9 + 1))):
            assert self.daemon.get(f"/filesystem-{route}/tree", query=query)["total"] >= 20

    def use_grpc(self, n):
        reply = self.grpc.Execute(pb.ExecuteRequest(config=shell(f"echo {n}")), timeout=60)
        assert reply.stdout == f"{n}\n".encode()
        call = self.grpc.Start(pb.StartRequest(config=shell("sleep 900")), timeout=60)
        next(call)
        call.cancel()

    def use_mcp(self, n):
        arguments = {"command": f"echo {n}", "waitForCompletion": True}
        call = {"name": "processExecute", "arguments": arguments}
        request = {"jsonrpc": "2.0", "id": n, "method": "tools/call", "params": call}
        accept = {"Accept": "application/json, text/event-stream"}
        result = ok(self.daemon.http.post("/mcp", json=request, headers=accept))["result"]
        assert result["structuredContent"]["logs"] == f"{n}\n"

    def use_a_terminal(self, n):
        with terminal(self.daemon, sessionId=n) as tty:
            tty.enter(f"echo =$(({n}+1))=", f"={n + 1}=")
            tty.send(type="input", data="exit\n")

    def use_and_leave_early(self, n):
        pid = self.daemon.start("echo hello; sleep 900")["pid"]
        for target in (f"/process/{pid}/logs/stream", "/v1/files/big", "/filesystem/big"):
            with open_stream(self.daemon, target) as client:
                client.recv(100)
        for target in (f"/process/{pid}/wait", "/filesystem-content-search/?query=nowhere"):
            open_stream(self.daemon, target).close()
        with half_sent(self.daemon, "/v1/files/never", bytes(n % 99_999)):
            ok(self.daemon.http.delete(f"/process/{pid}/kill"))

    def use_a_live_checkpoint(self, _):
        request = {"url": self.s3.put_url(self.key), "live": True}
        assert ok(self.daemon.http.post("/archive/export", json=request))["pauseMs"] >= 0
        time.sleep(5)


@pytest.mark.scale
@pytest.mark.timeout(300)
def test_a_stalled_body_is_given_up(daemon):
    with ExitStack() as stack:
        clients = []
        for target in ("PUT /v1/files/f", "POST /process", "POST /mcp"):
            client = socket.create_connection(("127.0.0.1", daemon.port), timeout=200)
            head = f"{target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{"
            stack.enter_context(client).sendall(head.encode())
            clients.append(client)
        for client in clients:
            assert b"the request body stalled" in client.makefile("rb").read()


@pytest.mark.scale
@pytest.mark.timeout(1200)
def test_ten_minutes_of_mixed_load_leave_memory_and_descriptors_flat(site, s3):
    files = "mkdir -p work/{tree,watched}; seq 999 | split -l2 - work/tree/; truncate -s8M work/big"
    box = site.box(pack(site.tree(files, busybox=True)))
    terminals = "mkdir /dev/pts; mount -t devpts devpts /dev/pts; ln -s pts/ptmx /dev/ptmx"
    run(*box.prefix, "/bin/sh", "-ec", terminals)
    flags = ("--grpc-port", 0, "--root-dir", "/work", "--store", "/run/store")
    env = {"WORKDIR": "/work", "SHELL": "/bin/sh", "PATH": f"/bin:{os.environ['PATH']}"}
    with (
        box.serve(*flags, "--terminal-idle-timeout", "1s", env=env) as daemon,
        channel(daemon) as connection,
        ThreadPoolExecutor(16) as pool,
    ):
        ok(daemon.http.post("/drives/mount", json={"driveName": "d", "mountPath": "/mnt/d"}))
        servers = [daemon.process.pid, int(run("pgrep", "-f", "sandkeep drive mount").stdout)]
        load, numbers = Load(daemon, process_pb2_grpc.ProcessServiceStub(connection), s3), count()
        clients = [getattr(load, name) for name in dir(load) if name.startswith("use_")]

        def repeat(client, until):
            while time.monotonic() < until:
                client(next(numbers))
                time.sleep(0.15)

        def measure():
            time.sleep(12)  # Until idle threads have ended.
            processes = len(run("pgrep", "-f", "sandkeep keep|sleep 900").stdout.split())
            return [*map(private_mib, servers), *map(descriptors, servers), processes]

        samples = []
        for _ in range(10):
            # Its connections are closed before the descriptors are counted.
            with httpx.Client(base_url=daemon.url, timeout=60, trust_env=False) as http:
                load.daemon = replace(daemon, http=http)
                list(pool.map(repeat, clients, [time.monotonic() + 60] * len(clients)))
            samples.append(measure())
            print(samples[-1])
        print(next(numbers), "rounds")
        assert daemon.http.get("/v1/files/never").status_code == 404
    # By the third minute, the list of finished processes is full.
    early, late = (
        [median(it) for it in zip(*part, strict=True)] for part in (samples[2:5], samples[7:])
    )
    allowances = [early[0] * 0.1 + 1, 1, 0, 0, 0]
    for before, after, allowance in zip(early, late, allowances, strict=True):
        assert after <= before + allowance, samples

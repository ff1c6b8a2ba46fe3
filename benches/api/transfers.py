"""Reads, uploads and the port proxy, beside nginx and `cp`."""

import json
import os
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import cast

from api.client import (
    MCP_HEADERS,
    connection,
    encode_tool_call,
    exchange,
    serve_in,
    served,
    tool_call,
)
from harness import background, eventually, free_port, is_listening, run, sh
from harness.daemon import Daemon, ok
from measure import Contender, Sample, command, race, sample, typical, warm_memory
from results import Section

SECTION = Section("API: files and ports")
INPUTS = "head -c 4K <(seq 9999) >small; head -c 1G /dev/urandom >big"


@dataclass
class Target:
    """A URL, the process that answers it, and any more arguments for wrk."""

    url: str
    pid: int
    options: tuple[object, ...] = ()

    def at(self, path: str, *options: object) -> "Target":
        return Target(self.url + path, self.pid, options)

    def one_of_many_requests(self) -> Sample:
        reports: list[str] = []
        wrk = ("wrk", "-t1", "-c16", "-d1", *self.options, self.url)
        cost = sample(lambda: reports.append(run(*wrk).stdout), [self.pid])
        assert not re.search("Non-2xx|errors", reports[0]), reports[0]
        return cost.per(int(re.findall(r"(\d+) requests in", reports[0])[0]))

    def download(self, name: str) -> Contender:
        return Contender(name, command("curl", "-sSf", self.url), servers=lambda: [self.pid])


def target_of(daemon: Daemon) -> Target:
    return Target(daemon.url, daemon.process.pid)


@contextmanager
def nginx(work: Path, location: str, more: str = "") -> Iterator[Target]:
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (settings := work / f"nginx-{port}.conf").write_text(f"""
        daemon off; user root root; master_process off; pid {work}/{port}.pid; events {{}}
        http {{
            {"".join(f"{kind}_temp_path {work}/.nginx;" for kind in kinds)} {more}
            access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
            server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }}
        }}""")
    program = Path(os.environ["SANDKEEP_TOOLS"], "conda/nginx/sbin/nginx")
    with background(program, "-e", "stderr", "-c", settings) as server:
        eventually(lambda: is_listening(port))
        yield Target(f"http://127.0.0.1:{port}", server.pid)


def compare_requests(peer: Target, ours: dict[str, Target], target: float | None) -> None:
    rounds = [[it.one_of_many_requests() for it in (peer, *ours.values())] for _ in range(9)]
    theirs, *costs = map(typical, zip(*rounds, strict=True))
    for job, cost in zip(ours, costs, strict=True):
        SECTION.compare(job, cost, "nginx", theirs, target)


def compare_downloads(peer: Target, ours: dict[str, Target], target: float | None) -> None:
    costs = race(peer.download("nginx"), *(it.download(job) for job, it in ours.items()))
    for job in ours:
        SECTION.compare(job, costs[job], "nginx", costs["nginx"], target)


def reads(work: Path) -> None:
    sh(INPUTS, work)
    body = json.dumps(tool_call("fsReadFile", path="small"))
    (work / "mcp.lua").write_text(f"wrk.method = 'POST'; wrk.body = '{body}'")
    mcp = ("-s", work / "mcp.lua", *(f"-H{name}: {value}" for name, value in MCP_HEADERS.items()))
    with serve_in(work) as daemon, nginx(work, f"root {work};") as peer:
        with connection(daemon.port) as client:
            exchange(client, encode_tool_call("fsReadFile", path="small"))
        ours = target_of(daemon)
        small = {
            "GET 4 KiB, Blaxel": ours.at("/filesystem/small?download=true"),
            "GET 4 KiB, Blaxel as JSON": ours.at("/filesystem/small"),
            "GET 4 KiB, sandboxd": ours.at("/v1/files/small"),
            "read 4 KiB, MCP": ours.at("/mcp", *mcp),
        }
        compare_requests(peer.at("/small"), small, 0.8)
        big = {
            "download 1 GiB, Blaxel": ours.at("/filesystem/big?download=true"),
            "download 1 GiB, sandboxd": ours.at("/v1/files/big"),
        }
        compare_downloads(peer.at("/big"), big, 0.8)


def proxy(work: Path) -> None:
    sh(INPUTS, work)
    passing = "proxy_pass http://origin; proxy_buffering off; proxy_buffer_size 256k;"
    passing += "proxy_buffers 4 256k;"
    with serve_in(work) as daemon, nginx(work, f"root {work};") as origin:
        port = origin.url.rpartition(":")[2]
        upstream = f"upstream origin {{ server 127.0.0.1:{port}; keepalive 32; }}"
        ours = target_of(daemon).at(f"/port/{port}")
        with nginx(work, passing, upstream) as peer:
            compare_requests(peer.at("/small"), {"GET 4 KiB, port proxy": ours.at("/small")}, 0.8)
            compare_downloads(peer.at("/big"), {"download 1 GiB, port proxy": ours.at("/big")}, 0.8)


def in_parts(daemon: Daemon, work: Path) -> None:
    """As Blaxel's SDKs send a large file."""
    route = "/filesystem-multipart"
    route += "/" + ok(daemon.http.post(f"{route}/initiate/copy"))["uploadId"]
    transfers = [
        f"-sSf -XPUT -F file=@{part} {daemon.url}{route}/part?partNumber={number}"
        for number, part in enumerate(sorted(work.glob("part-*")), 1)
    ]
    run("curl", "--parallel", "--parallel-max", 3, *" --next ".join(transfers).split())
    ok(daemon.http.post(f"{route}/complete", json=daemon.get(f"{route}/parts")))


def bare_upload(source: Path, target: Path, as_form: bool = False) -> None:
    """The same client, and a server that only receives on one thread and writes on another."""
    pipeline: SimpleQueue[memoryview] = SimpleQueue()
    spare: SimpleQueue[bytearray] = SimpleQueue()
    for _ in range(4):
        spare.put(bytearray(512 << 10))

    def write() -> None:
        with open(target, "wb", 0) as file:
            while chunk := pipeline.get(timeout=60):
                file.write(chunk)
                spare.put(cast(bytearray, chunk.obj))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        listener.settimeout(60)
        body = ("-F", f"file=@{source}") if as_form else ("-T", source)
        with background("curl", "-s", *body, f"127.0.0.1:{listener.getsockname()[1]}"):
            client = listener.accept()[0]
            left = int(re.findall(rb"Content-Length: (\d+)", client.recv(4096))[0])
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            while left and (size := client.recv_into(buffer := spare.get(timeout=60))):
                pipeline.put(memoryview(buffer)[:size])
                left -= size
            pipeline.put(memoryview(b""))
            writing.result()
            client.close()
    assert not left


def bare_parts(source: Path, target: Path) -> None:
    """The contract has the parts hashed with MD5 and stored, and only then joined."""
    stored, hashing = target.with_name("stored"), "ls part-* | xargs -P2 -n103 md5sum >/dev/null"
    with background("sh", "-ec", hashing, cwd=source.parent) as hashes:
        bare_upload(source, stored)
        assert hashes.wait() == 0
    run("cp", stored, target)
    stored.unlink()


def uploads(work: Path) -> None:
    sh(f"{INPUTS}; split -b5M big part-", work)
    big = work / "big"

    def clear() -> None:
        (work / "copy").unlink(missing_ok=True)
        warm_memory(3 << 30)

    with serve_in(work) as daemon:
        form = ("-XPUT", "-F", f"file=@{big}", f"{daemon.url}/filesystem/copy")
        jobs: dict[str, Callable[[], object]] = {
            "Blaxel": command("curl", "-sSf", *form),
            "sandboxd": command("curl", "-sSfT", big, f"{daemon.url}/v1/files/copy"),
            "Blaxel in parts": partial(in_parts, daemon, work),
        }
        ours = [
            Contender(name, job, clear, served(daemon, job).servers) for name, job in jobs.items()
        ]
        bare = partial(bare_upload, big, work / "copy")
        floors = [
            Contender("floor of Blaxel", partial(bare, as_form=True), clear),
            Contender("floor of sandboxd", bare, clear),
            Contender("floor of Blaxel in parts", partial(bare_parts, big, work / "copy"), clear),
        ]
        peer = Contender("cp", command("cp", big, work / "copy"), clear)
        costs = race(peer, *floors, *ours)
        run("cmp", big, work / "copy")
    for name in jobs:
        least = costs[f"floor of {name}"]
        SECTION.compare(f"upload 1 GiB, {name}", costs[name], "`cp`", costs["cp"], 1 / 1.15, least)


PARTS = {it.__name__: it for it in (reads, proxy, uploads)}

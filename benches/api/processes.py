"""Commands, their output, and the daemon's own footprint."""

import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from api.client import connection, encode, encode_tool_call, exchange, serve_in, served
from harness import SANDKEEP, background, free_port, is_listening, memory_mib, run, sh
from harness.sandboxd import pb, process_service, shell
from measure import Contender, Sample, race
from results import Section

SECTION = Section("API: processes and footprint")
FORMATS = {"Blaxel text": "text/plain", "Blaxel NDJSON": "application/x-ndjson"}


def own_cpu_ms(call: Callable[[], object]) -> float:
    """What the client itself spends on a call."""
    began, calls = time.process_time(), 200
    for _ in range(calls):
        call()
    return (time.process_time() - began) * 1000 / calls


def commands(work: Path) -> None:
    env, wanted = dict(os.environ), {"command": "true", "waitForCompletion": True}
    bare = Contender("bare", lambda: os.waitpid(os.posix_spawn("/bin/sh", argv, env), 0))
    argv = ["sh", "-c", "true"]
    with serve_in(work) as daemon, connection(daemon.port) as client:
        execute = process_service(daemon).Execute
        for interface, call in {
            "Blaxel": partial(exchange, client, encode("/process", wanted)),
            "gRPC from Python": partial(execute, pb.ExecuteRequest(config=shell("true"))),
            "MCP": partial(exchange, client, encode_tool_call("processExecute", **wanted)),
        }.items():
            costs = race(served(daemon, call), bare, rounds=1000)
            floor = Sample(costs["bare"].ms + own_cpu_ms(call))
            job = f"run `true` and wait, {interface}"
            SECTION.compare(job, costs["ours"], "bare `sh -c`", costs["bare"], 0.5, floor)


def logs(work: Path) -> None:
    def latency(interface: str, receive: Callable[[], object]) -> None:
        with open(work / "fifo", "wb", 0) as fifo:
            echo = Contender("", lambda: (fifo.write(b"x\n"), receive()), lambda: time.sleep(0.001))
            cost = race(echo, rounds=500)[""]
        SECTION.value(f"a write reaches the log stream, {interface}", cost.ms, "ms", at_most=1)

    def rate(interface: str, bytes_per_second: Callable[[], float]) -> None:
        typical = statistics.median(bytes_per_second() for _ in range(3)) / 1e6
        SECTION.value(f"log stream rate, {interface}", typical, "MB/s", at_least=200)

    def over_http(accept: str) -> float:
        url = f"{daemon.url}/process/{daemon.start('cat lines')['pid']}/logs/stream"
        options = ("-sfH", f"Accept: {accept}", "-o/dev/null", "-w%{speed_download}")
        return float(run("curl", *options, url).stdout)

    def over_grpc() -> float:
        began, events = time.perf_counter(), start(pb.StartRequest(config=shell("cat lines")))
        return sum(len(it.stdout) for it in events) / (time.perf_counter() - began)

    sh(f"mkfifo fifo; head -c 256M <(yes {'x' * 79}) >lines", work)
    with serve_in(work) as daemon:
        for interface, accept in FORMATS.items():
            pid = daemon.start("echo; cat fifo")["pid"]
            with connection(daemon.port) as client:
                client.sendall(encode(f"/process/{pid}/logs/stream", Accept=accept))
                while b"stdout" not in client.recv(4096):
                    pass
                latency(interface, partial(client.recv, 4096))
            rate(interface, partial(over_http, accept))
        start = process_service(daemon).Start
        events = start(pb.StartRequest(config=shell("cat fifo")))
        next(events)
        latency("gRPC from Python", partial(next, events))
        rate("gRPC from Python", over_grpc)


def footprint(work: Path) -> None:
    def start(program: object) -> tuple[float, float, float]:
        port, began = free_port(), time.perf_counter()
        flags = ("--rest-port", port, "--grpc-port", 0)
        with background(program, "serve", *flags, stderr=subprocess.DEVNULL) as process:
            while not is_listening(port):
                assert time.perf_counter() - began < 10, "the daemon did not start"
                time.sleep(0.00005)
            with connection(port) as client:
                exchange(client, encode("/health"))
            ms = (time.perf_counter() - began) * 1000
            return ms, memory_mib(process.pid, "VmRSS"), memory_mib(process.pid, "RssAnon")

    for place, program in (("on a tmpfs", shutil.copy(SANDKEEP, work)), ("as built", SANDKEEP)):
        starts = [start(program) for _ in range(30)]
        ms, idle, private = map(statistics.median, zip(*starts, strict=True))
        SECTION.value(f"idle memory, program {place}", idle, "MiB", at_most=10)
    SECTION.value("the private part of that", private, "MiB")
    SECTION.value("start to healthy", ms, "ms", at_most=4)
    with serve_in(work) as daemon:
        keeper = daemon.sh("sleep 60 & echo $PPID").strip()
        daemon.get("/filesystem//etc/passwd")
        SECTION.value(
            "memory after a command and a read", memory_mib(daemon.process.pid, "VmRSS"), "MiB"
        )
        SECTION.value(
            "private memory of each command's keeper", memory_mib(keeper, "RssAnon"), "MiB"
        )


PARTS = {it.__name__: it for it in (commands, logs, footprint)}

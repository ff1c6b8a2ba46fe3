"""Writes and commands under a daemon that is killed, and on filesystems that are full."""

import json
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from random import Random

import httpx
import pytest

from api.test_multipart import ROUTE, complete, send
from harness import eventually, mounted, run, sh
from harness.daemon import ok, open_files, serve
from harness.room import leave_free

KILLS = 25


def in_parts(daemon, path, data):
    """Returns the first reply that is a refusal, or the last."""
    if (reply := daemon.http.post(f"{ROUTE}/initiate/{path}")).is_error:
        return reply
    upload, parts = f"{ROUTE}/{reply.json()['uploadId']}", {1: data[:999], 2: data[999:]}
    for number, part in parts.items():
        if (reply := send(daemon, upload, number, part)).is_error:
            return reply
    return complete(daemon, upload, parts)


def by_copy(daemon, path, data):
    if (reply := daemon.http.put(f"/v1/files/{path}.source", content=data)).is_error:
        return reply
    query = {"destination": path, "overwrite": "true"}
    return daemon.http.post(f"/v1/files/{path}.source:copy", params=query)


REPLACERS = {
    "raw": lambda daemon, path, data: daemon.http.put(f"/v1/files/{path}", content=data),
    "form": lambda daemon, path, data: daemon.http.put(f"/filesystem/{path}", files={"file": data}),
    "json": lambda daemon, path, data: daemon.http.put(
        f"/filesystem/{path}", json={"content": data.decode()}
    ),
    "parts": in_parts,
    "copy": by_copy,
}


def append(daemon, path, data):
    return daemon.http.put(f"/v1/files/{path}?append=true", content=data)


def temporaries(*directories):
    found = (path for it in directories for path in it.rglob(".*"))
    return [path for path in found if path.name.startswith((".sandkeep-tmp-", ".tmp"))]


def until_killed(daemon, random, *steps):
    """Repeats each step on a thread of its own, and kills the daemon at a random moment."""

    def repeat(step):
        with suppress(httpx.TransportError):
            while True:
                step()
                progress.release()

    progress = threading.Semaphore(0)
    with ThreadPoolExecutor(len(steps)) as pool:
        threads = [pool.submit(repeat, step) for step in steps]
        for _ in range(random.randint(2, 3 * len(steps))):
            progress.acquire(timeout=10)
        time.sleep(random.uniform(0, 0.01))
        daemon.crash()
    for thread in threads:
        thread.result()


def test_a_kill_during_writes_loses_none_that_was_acknowledged(
    flags, scratch, work, record_property
):
    record_property("faults", KILLS)
    random, numbers, flags = Random(1), count(), (*flags, "--runtime-dir", scratch / "runtime")
    sh("mkdir tree copies; seq 200 | split -l1 - tree/; touch log", work)
    # What each file may hold: the last acknowledged version, and any that was sent since.
    allowed, appended, copies = {name: [] for name in REPLACERS}, [], []

    def replace(name):
        data = f"{next(numbers):9}\n".encode() * 20_000
        allowed[name].append(data)
        ok(REPLACERS[name](daemon, name, data))
        allowed[name] = [data]

    def append_line():
        line = f"{next(numbers):9}\n".encode() * 100
        ok(append(daemon, "log", line))
        appended.append(line)

    def copy_tree():
        target = f"copies/{next(numbers)}"
        ok(daemon.http.post("/filesystem-copy", json={"source": "tree", "destination": target}))
        copies.append(target)

    writers = [lambda name=name: replace(name) for name in REPLACERS]
    writers += [append_line, copy_tree]
    with serve(*flags, cwd=work) as daemon:
        for write in writers:
            write()
    for kills in range(KILLS + 1):
        with serve(*flags, cwd=work) as daemon:
            for name, versions in allowed.items():
                assert (work / name).read_bytes() in versions
            log = (work / "log").read_bytes()
            assert all(line in log for line in appended)
            assert all((work / target).exists() for target in copies)
            eventually(lambda: not run("find", scratch, "-name", ".*tmp*", check=False).stdout)
            assert all(len(os.listdir(copy)) == 200 for copy in (work / "copies").iterdir())
            listed = [it["uploadId"] for it in daemon.get(ROUTE)["uploads"]]
            assert sorted(listed) == sorted(it.name for it in scratch.glob("uploads/*"))
            if kills < KILLS:
                until_killed(daemon, random, *writers)


def test_a_kill_during_starts_neither_loses_nor_hides_a_process(
    flags, scratch, work, record_property
):
    record_property("faults", KILLS)
    random, numbers, flags = Random(2), count(), (*flags, "--runtime-dir", scratch / "runtime")
    acknowledged = set()

    def start(ending):
        name = f"p{next(numbers)}"
        daemon.start(f"echo {name}; : >{name}; {ending}", name=name)
        acknowledged.add(name)

    for _ in range(KILLS):
        with serve(*flags, cwd=work) as daemon:
            until_killed(daemon, random, lambda: start("exit 3"), lambda: start("exec sleep 900"))
    with serve(*flags, cwd=work) as daemon:
        listed = {it["name"] for it in daemon.get("/process")}
        eventually(lambda: set(os.listdir(work)) == listed)
        assert listed >= acknowledged and len(acknowledged) > KILLS

        def is_right(it):
            state = ("running", 0) if "sleep" in it["command"] else ("failed", 3)
            return (it["stdout"], it["status"], it["exitCode"]) == (it["name"] + "\n", *state)

        eventually(lambda: all(map(is_right, daemon.get("/process"))))
    eventually(lambda: not run("pgrep", "-f", f"keep {scratch}", check=False).stdout, 30)


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_write_to_a_full_disk_is_whole_or_refused(kind, scratch, record_property):
    random, outcomes = Random(3), []
    run("mkfs.ext4", "-qm0", "-b4096", "-O^has_journal", scratch / "image", "4M")
    source = ("-oloop", scratch / "image") if kind == "ext4" else ("-ttmpfs", "-osize=4m", "small")
    with (
        mounted(scratch / "disk", *source) as disk,
        serve("--root-dir", disk, "--upload-dir", disk / "uploads", cwd=disk) as daemon,
    ):
        ways = REPLACERS | {"append": append, "linked": REPLACERS["raw"]}
        for name, write in ways.items():
            for share in (0, *(random.uniform(n, n + 1) for n in range(4))):
                old, new = b"old\n" * 3000, b"new\n" * random.randrange(20_000, 60_000)
                leave_free(disk, 4 << 20)
                (disk / "file").write_bytes(old)
                if name == "linked":
                    os.link(disk / "file", disk / "file.link")
                leave_free(disk, int(len(new) * share))
                reply = write(daemon, "file", new)
                outcomes.append((name, reply.is_success))
                assert reply.is_success or "no space left" in reply.json()["error"], reply.text
                assert reply.is_success or reply.status_code in (422, 507)
                wanted = old if reply.is_error else old + new if name == "append" else new
                assert (disk / "file").read_bytes() == wanted, (name, share)
                assert not temporaries(disk) and not open_files(daemon, disk)
                uploads = daemon.get(ROUTE)["uploads"]
                assert len(uploads) == len(list(disk.glob("uploads/*")))
                shutil.rmtree(disk / "uploads", ignore_errors=True)
                sh("rm -f file*", disk)
    assert len(set(outcomes)) == 2 * len(ways)
    record_property("faults", sum(not fitted for _, fitted in outcomes))


def test_a_log_on_a_full_filesystem_is_right_or_marks_its_gaps(scratch, record_property):
    random, gaps = Random(4), 0
    expected = "".join(f"{number}\n" for number in range(1, 50_001))
    with (
        mounted(scratch / "state", "-t", "tmpfs", "-o", "size=8m,mode=700", "small") as state,
        serve("--runtime-dir", state) as daemon,
    ):
        for number in range(20):
            leave_free(state, 8 << 20)
            leave_free(state, random.choice([0, 4096, random.randrange(700_000)]))
            command = "seq 25000; seq 50000 >&2; seq 25001 50000; exit 5"
            done = daemon.run(command, name=f"p{number}")
            assert done["exitCode"] == 5
            stream = f"/process/p{number}/logs/stream"
            lines = daemon.http.get(stream, headers={"Accept": "application/x-ndjson"}).text
            records = [json.loads(line) for line in lines.splitlines()]
            for name in ("stdout", "stderr"):
                kept = "".join(it["data"] for it in records if it["type"] == name)
                is_cut = any(it["type"] == "truncated" and name in it["data"] for it in records)
                assert expected.endswith(kept) and is_cut == (kept != expected)
                assert re.sub(r"^\[truncated: \d+ earlier bytes\]\n", "", done[name]) == kept
                assert done[name].startswith("[truncated") == is_cut
            gaps += any(it["type"] == "truncated" for it in records)
    assert gaps > 5
    record_property("faults", gaps)

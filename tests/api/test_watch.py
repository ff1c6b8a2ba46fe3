"""`/watch/filesystem`."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import eventually, mounted, sh
from harness.daemon import ok, refused


@contextmanager
def watching(daemon, directory, suffix=""):
    """Gives a function that returns the events since it was last called."""
    with daemon.http.stream("GET", f"/watch/filesystem/{directory}{suffix}") as reply:
        assert reply.status_code == 200
        lines = reply.iter_lines()

        def events():
            (directory / "mark").mkdir()
            (directory / "mark").rmdir()
            found = []
            while found[-1:] != ["REMOVE mark"]:
                event = json.loads(next(lines))
                assert event["error"] is None
                found.append(
                    f"{event['op']} {Path(event['path'], event['name']).relative_to(directory)}"
                )
            return found[:-2]

        yield events


def test_each_kind_of_change(daemon, work):
    (work / "sub").mkdir()
    with watching(daemon, work) as events:
        sh("echo >a; chmod 600 a; mv a b; rm b; touch sub/unseen", work)
        assert events() == ["CREATE a", "WRITE a", "CHMOD a", "RENAME a", "CREATE b", "REMOVE b"]


@pytest.mark.parametrize("filesystem", ["tmpfs", "overlay"])
def test_a_write_through_the_api_is_one_plain_event(daemon, scratch, filesystem):
    sh("mkdir lower upper state", scratch)
    layers = f"lowerdir={scratch}/lower,upperdir={scratch}/upper,workdir={scratch}/state"
    options = layers if filesystem == "overlay" else "rw"
    with (
        mounted(scratch / "work/m", "-t", filesystem, "-o", options, "test") as root,
        watching(daemon, root, "/**") as events,
    ):
        ok(daemon.http.put("/filesystem/m/f", json={"content": "1"}))
        assert events() == ["CREATE f"]
        ok(daemon.http.put("/filesystem/m/f", files={"file": bytes(3 << 20)}))
        assert events() == ["WRITE f"]
        ok(daemon.http.put("/v1/files/m/f?mode=0600", content=b"2"))
        assert events() == ["WRITE f"]
        ok(daemon.http.post("/v1/files/m/f:copy?destination=m/g"))
        assert events() == ["CREATE g"]


def test_a_recursive_watch_follows_directories(daemon, work, scratch):
    sh("mkdir -p work/old/deep outside/x/y; touch outside/x/y/z", scratch)
    with watching(daemon, work, "%2F**?ignore=.log,skip") as events:
        sh("mkdir old/deep/new skip; touch a.log; mv ../outside/x .", work)
        assert events() == ["CREATE old/deep/new", "CREATE x", "CREATE x/y", "CREATE x/y/z"]
        sh("mv old renamed; mv x ../outside", work)
        assert {"RENAME old", "CREATE renamed", "RENAME x"} <= set(events())
        sh("mkdir renamed/deep/new/d skip/d ../outside/x/gone", work)
        assert events() == ["CREATE renamed/deep/new/d"]


def test_overflow_is_reported_and_the_watch_goes_on(daemon, work):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with daemon.http.stream("GET", "/watch/filesystem/**") as reply:
        daemon.process.send_signal(signal.SIGSTOP)
        for number in range(limit + 1000):
            os.mknod(work / str(number))
        (work / "late").mkdir()
        daemon.process.send_signal(signal.SIGCONT)
        events = map(json.loads, reply.iter_lines())
        assert "overflow" in next(it for it in events if it["op"] == "OVERFLOW")["error"]
        (work / "late/seen").mkdir()
        assert next(events) == {
            "op": "CREATE",
            "name": "seen",
            "path": f"{work}/late",
            "error": None,
        }


def test_a_watch_ends_with_its_directory_or_its_client(daemon, work):
    def watches():
        descriptors = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
        return sum("inotify" in os.path.realpath(it) for it in descriptors)

    (work / "d").mkdir()
    with daemon.http.stream("GET", "/watch/filesystem/d") as reply:
        (work / "d").rmdir()
        assert [json.loads(line)["op"] for line in reply.iter_lines()] == ["REMOVE"]
    eventually(lambda: watches() == 0)
    with daemon.http.stream("GET", "/watch/filesystem/"):
        assert watches() == 1
    eventually(lambda: watches() == 0)


def test_a_watch_ends_though_a_process_stands_in_its_removed_directory(daemon, work):
    sh("mkdir d other; touch d/f", work)
    daemon.start("exec sleep 99", workingDir=f"{work}/d")
    with daemon.http.stream("GET", "/watch/filesystem/d") as reply:
        sh("rmdir other; rm -r d; mkdir d", work)
        events = [(it["op"], it["name"]) for it in map(json.loads, reply.iter_lines())]
    assert events == [("REMOVE", "f"), ("REMOVE", "d")]


def test_only_a_directory_can_be_watched(daemon, work):
    (work / "f").touch()
    refused(daemon.http.get("/watch/filesystem/f"), 400, "not a directory")
    refused(daemon.http.get("/watch/filesystem/nope/**"), 400, "not found")

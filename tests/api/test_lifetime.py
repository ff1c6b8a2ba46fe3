"""Starting, crashing and stopping the daemon itself."""

import fcntl
import os
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from harness import SANDKEEP, background, eventually, free_port, mounted, run, sandkeep
from harness.daemon import launch, ok, refused, serve


def children(pid):
    return [int(word) for word in run("pgrep", "-P", pid, check=False).stdout.split()]


def test_any_free_port_is_not_that_of_an_earlier_daemon():
    with mounted(Path("/run/sandkeep"), "-t", "tmpfs", "state") as states:
        earlier = {port for port in range(1024, 65536) if port % 3}
        for port in earlier:
            (states / str(port)).mkdir()
        for _ in range(10):
            with serve() as daemon:
                assert daemon.port not in earlier


def test_processes_outlive_a_crash_with_their_output_and_exit_codes(scratch):
    def when(name):
        return f"until [ -e {scratch}/{name} ]; do sleep 0.01; done"

    flags = ("--runtime-dir", scratch / ("long-" * 30))
    with serve(*flags) as first:
        before = first.run("echo old; exit 2", name="before")
        first.start(
            f"echo 0; {when('down')}; seq 99999; touch {scratch}/over; exit 7", name="meanwhile"
        )
        after = first.start(f"echo a; {when('up')}; echo b", name="after")
        first.start("setsid sleep 900 & echo $!; cat; echo eof; wait", name="tree", stdin=True)
        first.crash()
    (scratch / "down").touch()
    eventually((scratch / "over").exists)

    with serve(*flags) as second:
        assert second.get("/process/before") == before
        assert second.get("/process/meanwhile/wait")["exitCode"] == 7
        numbers = second.get("/process/meanwhile/logs")["stdout"].split()
        assert numbers == [str(number) for number in range(100000)]

        assert second.get("/process/after")["pid"] == after["pid"]
        refused(second.http.post("/process", json={"command": "true", "name": "after"}), 400)
        (scratch / "up").touch()
        assert second.http.get("/process/after/logs/stream").text == "stdout:a\nstdout:b\n"

        eventually(lambda: "eof" in second.get("/process/tree")["stdout"])
        refused(second.http.post("/process/tree/stdin", content=b"x"), 409, "closed")
        ok(second.http.delete("/process/tree/kill"))
        assert not Path("/proc", second.get("/process/tree")["stdout"].split()[0]).exists()
        assert second.sh("echo new") == "new\n"
        assert second.get("/process/before") == before


def test_a_keeper_survives_signals_while_it_starts_commands(daemon):
    keeper = daemon.sh("echo $PPID")
    with background("sh", "-c", f"while kill {keeper.strip()}; do sleep 0; done"):
        assert {daemon.sh("echo $PPID") for _ in range(100)} == {keeper}


def test_the_loss_of_a_keeper_is_survived(daemon):
    assert daemon.sh("kill $PPID; sleep 0.1; echo $PPID") == daemon.sh("echo $PPID")
    done = daemon.run("sleep 0.1; kill -9 $PPID; sleep 900")
    assert (done["status"], done["exitCode"]) == ("killed", -1)
    eventually(lambda: not Path("/proc", done["pid"]).exists())
    idle_keeper = int(daemon.sh("echo $PPID"))
    os.kill(idle_keeper, signal.SIGKILL)
    assert daemon.sh("echo fine") == "fine\n"
    eventually(lambda: idle_keeper not in children(daemon.process.pid))


def test_a_command_that_a_dying_keeper_never_read_goes_to_another(daemon):
    keeper = int(daemon.sh("echo $PPID"))
    os.kill(keeper, signal.SIGSTOP)
    with background("sh", "-c", f"sleep 0.5; kill -9 {keeper}"):
        assert int(daemon.sh("echo $PPID")) != keeper


def test_a_command_that_kills_its_keeper_is_not_run_again(daemon, scratch):
    for number in range(20):
        daemon.sh("true")
        command = f"echo {number} >>{scratch}/runs; kill -9 $PPID"
        daemon.http.post("/process", json={"command": command, "waitForCompletion": True})
    assert (scratch / "runs").read_text().split() == [str(it) for it in range(20)]


def test_as_pid_1_it_reaps_orphans_and_survives_a_crash():
    namespace = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
    with serve("--port", free_port(), prefix=namespace) as daemon:
        (init,) = children(daemon.process.pid)
        (server,) = children(init)
        run("nsenter", "-t", init, "-p", "sh", "-c", "sleep 1 >/dev/null 2>&1 & exit")
        assert len(children(init)) == 2
        eventually(lambda: children(init) == [server])

        daemon.start("sleep 900", name="survivor")
        os.kill(server, signal.SIGKILL)
        eventually(lambda: daemon.log.count("listening on") == 2)
        assert httpx.get(f"{daemon.url}/process/survivor").json()["status"] == "running"
        os.kill(init, signal.SIGTERM)
        assert daemon.process.wait(20) == 0


def test_shutdown_is_graceful(daemon, work):
    daemon.start("trap 'echo bye >bye; exit' TERM; touch a; sleep 900 & wait")
    stubborn = daemon.start("trap '' TERM; touch b; sleep 900")
    eventually(lambda: (work / "a").exists() and (work / "b").exists())
    with daemon.http.stream("GET", f"/process/{stubborn['pid']}/logs/stream") as stream:
        daemon.process.terminate()
        eventually((work / "bye").exists)
        refused(daemon.http.get("/v1/health"), 503, "shutting down")
        refused(daemon.http.post("/process", json={"command": "true"}), 503, "shutting down")
        assert stream.read() == b""
    assert daemon.process.wait(20) == 0
    assert not Path("/proc", stubborn["pid"]).exists()


def test_the_startup_command_runs_once_and_prints_to_the_daemons_log(scratch):
    flags = (
        "--runtime-dir",
        scratch / "state",
        "-c",
        f"echo in $PWD; echo >>{scratch}/n; sleep 900",
    )
    with serve(*flags) as first:
        eventually(lambda: "in /\n" in first.log)
        first.crash()
    with serve(*flags) as second:
        time.sleep(0.2)
        assert [it["status"] for it in second.get("/process")] == ["running"]
        assert (scratch / "n").read_text() == "\n"


@pytest.mark.parametrize(
    "flags",
    [
        "-port PORT -disable-telemetry",
        "--p=PORT --disable-telemetry=true",
        (
            "-rest-port=PORT -grpc-port 0 -listen-host localhost -shutdown-timeout 1m30s"
            " -http-idle-timeout=0 -stream-chunk-size 4096 -zap-devel -zap-log-level debug"
        ),
    ],
)
def test_upstream_command_lines_work_with_no_subcommand(flags):
    port = free_port()
    with launch(SANDKEEP, *flags.replace("PORT", str(port)).split()) as daemon:
        assert daemon.port == port
        assert (daemon.grpc_port is not None) == ("grpc" in flags)
        assert daemon.get("/health")["status"] == "ok"
    assert "0.1" in sandkeep("-version").stdout


def test_state_is_private_and_on_a_tmpfs(scratch):
    with (
        mounted(scratch / "disk", "-t", "ramfs", "disk") as disk,
        serve("--runtime-dir", disk / "state"),
    ):
        assert run("stat", "-f", "-c%T", disk / "state").stdout == "tmpfs\n"
        assert (disk / "state").stat().st_mode & 0o777 == 0o700
        second = sandkeep("serve", "-p", 0, "--runtime-dir", disk / "state", check=False)
        assert "another daemon is using" in second.stderr


@pytest.mark.parametrize("held", ["folder", "port"])
def test_a_start_outwaits_what_a_killed_daemon_still_holds(scratch, held):
    """A child that it was starting has copies of its descriptors for a moment."""
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, folder = listener.getsockname()[1], os.open(scratch, os.O_RDONLY)
            fcntl.flock(folder, fcntl.LOCK_EX)
            copy = folder if held == "folder" else listener.fileno()
            stack.enter_context(background("sleep", 0.7, pass_fds=[copy]))
            os.close(folder)
        with serve("--port", port, "--runtime-dir", scratch) as daemon:
            assert daemon.get("/health")["status"] == "ok"


def test_a_taken_port_is_named(daemon):
    failed = sandkeep("serve", "-p", daemon.port, check=False)
    assert failed.returncode == 1 and f"cannot listen on 127.0.0.1:{daemon.port}" in failed.stderr

"""The Blaxel process routes."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from pathlib import Path

import pytest

from harness import eventually, free_port
from harness.daemon import ok, refused, serve


def alive(pid):
    """Zombies count: they must be reaped too."""
    return Path(f"/proc/{int(pid)}").exists()


def printed_pids(daemon, name, count):
    def pids():
        words = daemon.get(f"/process/{name}")["stdout"].split()
        return words if len(words) == count else None

    return eventually(pids)


def test_a_finished_process_has_every_field(daemon, work):
    (work / "sub").mkdir()
    command = 'echo "$A $PWD"; echo oops >&2; exit 3'
    done = daemon.run(command, name="job", env={"A": "é b"}, workingDir=f"{work}/sub", extra=None)
    for key in ("startedAt", "completedAt"):
        assert abs(parsedate_to_datetime(done[key]).timestamp() - time.time()) < 60
    assert {k: v for k, v in done.items() if k not in ("pid", "startedAt", "completedAt")} == {
        "name": "job",
        "command": command,
        "workingDir": f"{work}/sub",
        "status": "failed",
        "exitCode": 3,
        "restartOnFailure": False,
        "maxRestarts": 0,
        "restartCount": 0,
        "keepAlive": False,
        "stdin": False,
        "stdout": f"é b {work}/sub\n",
        "stderr": "oops\n",
        "logs": f"é b {work}/sub\noops\n",
    }
    assert daemon.get("/process/job") == daemon.get(f"/process/{done['pid']}") == done
    assert daemon.get("/process") == [done]
    assert daemon.get("/process/job/logs") == {k: done[k] for k in ("stdout", "stderr", "logs")}


def test_defaults(daemon, work):
    done = daemon.run("echo $$; pwd", name=None, env=None, timeout=None)
    assert re.fullmatch("proc-[a-z0-9]{8}", done["name"])
    assert (done["status"], done["stdout"]) == ("completed", f"{done['pid']}\n{work}\n")


def test_a_command_starts_clean(daemon):
    assert daemon.sh("ls /proc/self/fd").split() == ["0", "1", "2", "3"]
    status = daemon.sh("exec cat /proc/self/status")
    assert re.search(r"SigBlk:\s+0+\n", status)
    assert daemon.run("yes | head -1")["stderr"] == ""


def test_the_shell_can_be_chosen():
    with serve(env={"SHELL": "/bin/bash", "SHELL_ARGS": "-e  -c"}) as daemon:
        assert daemon.run("echo ${BASH_VERSION:+bash}; false; echo no")["stdout"] == "bash\n"
    with serve(env={"SHELL": "/bin/not-in-this-image"}) as daemon:
        assert daemon.sh("echo hi") == "hi\n"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({}, 400, "command is required"),
        ({"command": 5}, 400, "command: invalid type"),
        ({"command": "a\0b"}, 400, "NUL"),
        ({"command": "x" * 200_000}, 400, "longer than"),
        ({"command": "true", "name": "n" * 256}, 400, "name is longer"),
        ({"command": "true", "env": {"A=B": "c"}}, 400, "cannot name a variable"),
        ({"command": "true", "timeout": -1}, 400, "timeout"),
        ({"command": "true", "waitForPorts": [70000]}, 400, "waitForPorts"),
        ({"command": "true", "workingDir": "/nope"}, 422, "folder /nope does not exist"),
    ],
)
def test_bad_requests_name_their_cause(daemon, fields, status, cause):
    refused(daemon.http.post("/process", json=fields), status, cause)
    assert daemon.get("/process") == []
    assert daemon.sh("echo fine") == "fine\n"


def test_unknown_processes(daemon):
    for path in ("", "/logs", "/logs/stream", "/wait"):
        refused(daemon.http.get(f"/process/nope{path}"), 404, "nope")
    for path in ("", "/kill", "/stdin"):
        refused(daemon.http.delete(f"/process/nope{path}"), 404, "nope")


def test_a_name_is_text_and_selects_its_newest_process(daemon):
    first = daemon.run("echo one", name="../a b")
    second = daemon.start("echo two; sleep 900", name="../a b")
    refused(
        daemon.http.post("/process", json={"command": "true", "name": "../a b"}), 400, "already"
    )
    assert daemon.get("/process/..%2Fa%20b")["pid"] == second["pid"]
    assert daemon.get(f"/process/{first['pid']}")["stdout"] == "one\n"


def test_racing_starts_get_a_name_once(daemon):
    request = {"command": "sleep 900", "name": "only"}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: daemon.http.post("/process", json=request), range(8))
    assert sorted(reply.status_code for reply in replies) == [200] + [400] * 7


@pytest.mark.parametrize(("route", "status"), [("/kill", "killed"), ("", "stopped")])
def test_ending_a_process_reaches_every_descendant(daemon, route, status):
    daemon.start(
        "sleep 900 & echo $!; setsid sleep 901 & echo $!;(setsid env -i sleep 902 & echo $!); wait",
        name="tree",
    )
    bystander = daemon.start("sleep 900")
    pids = printed_pids(daemon, "tree", 3)
    assert all(map(alive, pids))
    assert f"{status} successfully" in ok(daemon.http.delete(f"/process/tree{route}"))["message"]
    done = daemon.get("/process/tree/wait")
    assert (done["status"], done["exitCode"]) == (status, -1)
    eventually(lambda: not any(map(alive, pids)))
    assert alive(bystander["pid"])
    ok(daemon.http.delete(f"/process/tree{route}"))


def test_a_kill_outruns_descendants_that_keep_forking(daemon, work):
    (work / "hop").write_text("echo >>hops; setsid sh hop &")
    daemon.start("sh hop; sleep 900", name="hopper")
    eventually(lambda: (work / "hops").exists() and (work / "hops").stat().st_size > 20)
    ok(daemon.http.delete("/process/hopper/kill"))
    hops = (work / "hops").stat().st_size
    time.sleep(0.2)
    assert (work / "hops").stat().st_size == hops


def test_a_stop_does_not_escalate(daemon):
    daemon.start("trap 'echo term' TERM; echo 1; while :; do sleep 0.05; done", name="deaf")
    printed_pids(daemon, "deaf", 1)
    ok(daemon.http.delete("/process/deaf"))
    assert printed_pids(daemon, "deaf", 2) == ["1", "term"]
    assert daemon.get("/process/deaf/wait", timeout=0)["status"] == "running"
    ok(daemon.http.delete("/process/deaf/kill"))
    assert daemon.get("/process/deaf")["status"] == "killed"


def test_a_daemonized_child_holds_up_nothing_and_can_be_killed_later(daemon):
    done = daemon.run("setsid sleep 900 & echo hi; echo $! >&2", name="launcher")
    assert (done["status"], done["stdout"]) == ("completed", "hi\n")
    assert alive(done["stderr"])
    ok(daemon.http.delete("/process/launcher/kill"))
    assert not alive(done["stderr"])
    refused(daemon.http.delete("/process/launcher"), 404, "not running")


def test_no_output_or_exit_code_is_ever_lost(daemon):
    numbers = "".join(f"{n}\n" for n in range(1, 20001))

    def attempt(_):
        done = daemon.run("seq 20000; echo last >&2; exit 3")
        return (done["stdout"], done["stderr"], done["exitCode"]) == (numbers, "last\n", 3)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(attempt, range(1000)))


def test_only_the_newest_finished_processes_are_kept(scratch):
    with serve("--runtime-dir", scratch / "state") as daemon:
        running = daemon.start("sleep 900")
        for number in range(1020):
            daemon.run("echo", name=f"p{number}")
        names = [process["name"] for process in daemon.get("/process")]
        assert names == [running["name"]] + [f"p{number}" for number in range(20, 1020)]
        assert len(list(scratch.glob("state/processes/*.stdout"))) == 1000
        ok(daemon.http.delete(f"/process/{running['pid']}/kill"))
        eventually(lambda: len(daemon.get("/process")) == 1000)
        assert daemon.get(f"/process/{running['pid']}")["status"] == "killed"


def test_timeout_bounds_only_the_wait(daemon):
    request = {"command": "sleep 900", "name": "slow", "timeout": 1, "waitForCompletion": True}
    refused(daemon.http.post("/process", json=request), 422, "timed out")
    running = daemon.get("/process/slow/wait", timeout=0)
    assert (running["status"], running["completedAt"]) == ("running", "")
    refused(daemon.http.get("/process/slow/wait?timeout=soon"), 400, "timeout")


def test_keep_alive_holds_the_sandbox_and_kills_at_the_timeout(scratch):
    with serve(env={"BLAXEL_SCALE_FILE": scratch / "scale"}) as daemon:
        request = {"command": "sleep 900", "name": "k", "keepAlive": True, "timeout": 1}
        reply = daemon.http.post("/process", json=request | {"waitForCompletion": True})
        refused(reply, 422, "timed out")
        assert daemon.get("/process/k/wait")["status"] == "killed"
        assert (scratch / "scale").read_text() == "=0+-"
        daemon.run("sleep 0.1; kill -9 $PPID; sleep 900", keepAlive=True)
        assert (scratch / "scale").read_text() == "=0+-+-"
    with serve(env={"BL_DISABLE_KEEPALIVE": "true"}) as daemon:
        refused(daemon.http.post("/process", json=request), 400, "keepAlive is disabled")


def test_restarts(daemon):
    endless = daemon.start("exit 1", restartOnFailure=True, maxRestarts=-1)
    recovers = daemon.start(
        "mkdir x || exec sleep 900; exit 1", restartOnFailure=True, maxRestarts=3
    )
    assert daemon.run("exit 1", restartOnFailure=True)["restartCount"] == 0
    assert daemon.run("true", restartOnFailure=True, maxRestarts=3)["restartCount"] == 0
    done = daemon.run("echo try; exit 7", restartOnFailure=True, maxRestarts=2)
    assert (done["status"], done["exitCode"], done["restartCount"]) == ("failed", 7, 2)
    assert re.findall(r"try|Attempting restart \d/2", done["stdout"]) == [
        "try",
        "Attempting restart 1/2",
        "try",
        "Attempting restart 2/2",
        "try",
    ]
    assert "Attempting restart 1/unlimited" in daemon.get(f"/process/{endless['pid']}")["stdout"]
    for process in (endless, recovers):
        ok(daemon.http.delete(f"/process/{process['pid']}/kill"))
        assert daemon.get(f"/process/{process['pid']}")["status"] == "killed"


def listener(host, port):
    code = f"import socket,time; s=socket.create_server(('{host}',{port})); time.sleep(900)"
    return f'{sys.executable} -c "{code}"'


def test_wait_for_ports(daemon):
    # The tests' network namespace has only loopback, so 0.0.0.0 exposes nothing.
    first, second, local = free_port(), free_port(), free_port()
    both = f"{listener('0.0.0.0', first)} & sleep 0.2; setsid {listener('0.0.0.0', second)} &"
    daemon.start(both, waitForPorts=[first, second])
    assert f":{second} " in daemon.sh("ss -ltn")

    def attempt(command, port, **fields):
        request = {"command": command, "waitForPorts": [port], **fields}
        return daemon.http.post("/process", json=request)

    refused(attempt("sleep 900", first, timeout=1), 422, "timed out")
    refused(attempt(listener("127.0.0.1", local), local, timeout=2), 422, "loopback only")
    refused(attempt("exit 4", free_port()), 422, "exited with code 4")


def test_without_stdin_a_reader_gets_end_of_file(daemon):
    assert daemon.run("cat; echo done", name="cat")["stdout"] == "done\n"
    refused(daemon.http.post("/process/cat/stdin", content=b"x"), 409, "stdin")
    refused(daemon.http.delete("/process/cat/stdin"), 409, "stdin")


def test_stdin_keeps_bodies_whole(daemon):
    daemon.start("tr -s abcd", name="squeeze", stdin=True)

    def write(body):
        return daemon.http.post("/process/squeeze/stdin", content=body)

    with ThreadPoolExecutor(4) as pool:
        list(map(ok, pool.map(write, [letter.encode() * 1_000_000 for letter in "abcd"])))
    refused(write(bytes(8 * 2**20 + 1)), 413, "8 MiB")
    ok(daemon.http.delete("/process/squeeze/stdin"))
    ok(daemon.http.delete("/process/squeeze/stdin"))
    assert sorted(daemon.get("/process/squeeze/wait")["stdout"]) == list("abcd")
    refused(write(b"late"), 409, "closed")


def test_a_process_that_does_not_read_its_stdin_is_reported(daemon):
    daemon.start("sleep 900", name="deaf", stdin=True)
    refused(daemon.http.post("/process/deaf/stdin", content=bytes(2**20)), 503, "not reading")

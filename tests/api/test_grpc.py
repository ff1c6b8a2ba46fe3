"""sandboxd's gRPC services."""

import os
import time
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from k8s_agent_sandbox.watcher._watcher_stubs import watcher_pb2, watcher_pb2_grpc

from harness import eventually, sh
from harness.sandboxd import channel, fails, pb, process_service, shell


@pytest.fixture
def service(daemon):
    return process_service(daemon)


def start(service, script, **fields):
    call = service.Start(pb.StartRequest(config=shell(script), **fields), timeout=60)
    return call, next(call).init.process_id


def finish(call):
    *output, last = call
    assert last.WhichOneof("event") == "exit"
    return (
        b"".join(it.stdout for it in output),
        b"".join(it.stderr for it in output),
        last.exit.exit_code,
    )


def read_until(call, end):
    text = b""
    while end not in text:
        text += next(call).stdout
    return text


def test_execute(service, work):
    (work / "sub").mkdir()
    config = shell("cat; echo $A $(pwd); echo e >&2; exit 4", env_vars={"A": "1"}, cwd="sub")
    done = service.Execute(pb.ExecuteRequest(config=config))
    assert (done.stdout, done.stderr, done.exit_code) == (f"1 {work}/sub\n".encode(), b"e\n", 4)
    literal = pb.ProcessConfig(command=["echo", "$HOME;", "*"])
    assert service.Execute(pb.ExecuteRequest(config=literal)).stdout == b"$HOME; *\n"


def test_refusals(service, work):
    sh("ln -s / out; touch plain", work)
    for config, code in [
        (None, "INVALID_ARGUMENT"),
        (pb.ProcessConfig(command=["a\0"]), "INVALID_ARGUMENT"),
        (pb.ProcessConfig(command=["no-such-program"]), "NOT_FOUND"),
        (pb.ProcessConfig(command=["./plain"]), "PERMISSION_DENIED"),
        (shell("true", cwd=".."), "PERMISSION_DENIED"),
        (shell("true", cwd="out"), "PERMISSION_DENIED"),
        (shell("true", cwd="nope"), "NOT_FOUND"),
    ]:
        with fails(code):
            service.Execute(pb.ExecuteRequest(config=config))
    with fails("RESOURCE_EXHAUSTED", "16 MiB"):
        service.Execute(pb.ExecuteRequest(config=shell("yes")))


def test_limits(service):
    def execute(script, **limits):
        return service.ExecuteWithLimits(
            pb.ExecuteWithLimitsRequest(config=shell(script), **limits)
        )

    done = execute("seq 99999; echo e >&2; exit 2", stdout_limit_bytes=4, stderr_limit_bytes=2)
    assert (done.stdout, done.stdout_truncated, done.stderr, done.stderr_truncated) == (
        b"1\n2\n",
        True,
        b"e\n",
        False,
    )
    assert (done.exit_code, done.termination_reason) == (2, 1)
    late = execute("setsid sleep 900 & echo $!; wait", time_limit={"seconds": 1})
    assert (late.exit_code, late.termination_reason, late.elapsed_duration.seconds > 0) == (
        -1,
        2,
        True,
    )
    assert not Path(f"/proc/{int(late.stdout)}").exists()


def test_a_stream_carries_input_and_all_output(service):
    call, process_id = start(service, "cat; echo e >&2; exit 3")
    assert process_id == 1
    with fails("FAILED_PRECONDITION", "terminal"):
        service.ResizeTTY(pb.ResizeTTYRequest(process_id=1, cols=1, rows=1))
    data = os.urandom(50_000)
    service.WriteStdin(pb.WriteStdinRequest(process_id=1, input=data))
    service.WriteStdin(pb.WriteStdinRequest(process_id=1, eof={}))
    assert finish(call) == (data, b"e\n", 3)
    with fails("NOT_FOUND"):
        service.WriteStdin(pb.WriteStdinRequest(process_id=1, input=b"late"))


@pytest.mark.parametrize("pty", [None, pb.PTY(cols=80, rows=24)])
def test_a_slow_client_loses_nothing_though_a_descendant_holds_the_stream(service, pty):
    call, _ = start(service, "setsid sleep 900 & head -c 9000000 /dev/zero; printf end", pty=pty)
    time.sleep(0.5)
    assert finish(call) == (bytes(9_000_000) + b"end", b"", 0)


def test_a_descendant_that_keeps_writing_holds_up_nothing_and_lives_on(service, work):
    script = "(while echo; do echo >>beats; sleep 0.01; done) & exit 5"
    assert service.Execute(pb.ExecuteRequest(config=shell(script)), timeout=30).exit_code == 5
    eventually((work / "beats").exists)
    beats = (work / "beats").stat().st_size
    eventually(lambda: (work / "beats").stat().st_size > beats + 5)


@pytest.mark.parametrize(("signal", "code"), [("SIGINT", 7), ("SIGTERM", 8), ("SIGKILL", -1)])
def test_signals(service, signal, code):
    script = "trap 'exit 7' INT; trap 'exit 8' TERM; echo up; while :; do sleep 0.05; done"
    call, process_id = start(service, script)
    read_until(call, b"up")
    with fails("INVALID_ARGUMENT"):
        service.SendSignal(pb.SendSignalRequest(process_id=process_id))
    service.SendSignal(pb.SendSignalRequest(process_id=process_id, signal=f"SIGNAL_{signal}"))
    assert finish(call)[2] == code


@pytest.mark.parametrize("loss", ["cancel", "crash"])
def test_losing_the_stream_kills_every_descendant(daemon, service, loss):
    call, _ = start(service, "setsid sleep 900 & echo $!; wait")
    pid = int(read_until(call, b"\n"))
    {"cancel": call.cancel, "crash": daemon.crash}[loss]()
    eventually(lambda: not Path(f"/proc/{pid}").exists())


def test_a_terminal(service):
    script = "stty size </dev/tty >&2; cat; stty size; read last; echo got $last >f; exec cat f -"
    call, process_id = start(service, script, pty=pb.PTY(cols=100, rows=30))
    assert read_until(call, b"\n") == b"30 100\r\n"
    service.ResizeTTY(pb.ResizeTTYRequest(process_id=process_id, cols=50, rows=10))
    service.WriteStdin(pb.WriteStdinRequest(process_id=process_id, eof={}))
    assert read_until(call, b"\n") == b"10 50\r\n"
    service.WriteStdin(pb.WriteStdinRequest(process_id=process_id, input=b"more\n"))
    read_until(call, b"got more")
    service.WriteStdin(pb.WriteStdinRequest(process_id=process_id, input=b"\x03"))
    assert finish(call)[1:] == (b"", -1)


def test_reflection_describes_what_the_sdk_was_built_from(daemon):
    def shape(file):
        messages = {
            name: [(it.number, it.name, it.type) for it in message.fields]
            for name, message in file.message_types_by_name.items()
        }
        methods = {
            it.full_name: (it.input_type.name, it.output_type.name, it.server_streaming)
            for service in file.services_by_name.values()
            for it in service.methods
        }
        enums = {
            name: {it.name: it.number for it in enum.values}
            for name, enum in file.enum_types_by_name.items()
        }
        return messages, methods, enums

    database = ProtoReflectionDescriptorDatabase(channel(daemon))
    assert {"process.v1.ProcessService", "watcher.v1.FileWatcherService"} <= set(
        database.get_services()
    )
    for theirs in (pb.DESCRIPTOR, watcher_pb2.DESCRIPTOR):
        assert shape(DescriptorPool(database).FindFileByName(theirs.name)) == shape(theirs)


def test_watches_are_confined_and_counted(daemon, work):
    def watch(path):
        stub = watcher_pb2_grpc.FileWatcherServiceStub(connection)
        return stub.WatchDir(watcher_pb2.WatchDirRequest(path=path), timeout=60)

    sh("ln -s / out; touch f", work)
    with channel(daemon) as connection:
        for path, code in {
            "out": "PERMISSION_DENIED",
            "nope": "NOT_FOUND",
            "f": "INVALID_ARGUMENT",
        }.items():
            with fails(code):
                next(watch(path))
        calls = [watch(".") for _ in range(64)]
        for call in calls:
            call.initial_metadata()
        with fails("RESOURCE_EXHAUSTED"):
            next(watch("."))
        (work / "d").mkdir()
        assert {next(call).path for call in calls} == {"d"}


def test_an_overflow_is_a_watchs_last_event(daemon, work):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    stub = watcher_pb2_grpc.FileWatcherServiceStub(channel(daemon))
    call = stub.WatchDir(watcher_pb2.WatchDirRequest(path="."), timeout=60)
    call.initial_metadata()
    daemon.process.send_signal(SIGSTOP)
    for number in range(limit + 1000):
        os.mknod(work / str(number))
    daemon.process.send_signal(SIGCONT)
    *_, last = call
    assert last.type == watcher_pb2.FILE_EVENT_TYPE_ERROR and "overflow" in last.error

"""Starts `sandkeep serve` and talks to it."""

import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from harness import PATIENCE, SANDKEEP, background, eventually, memory_mib


@dataclass
class Daemon:
    process: subprocess.Popen[Any]
    http: httpx.Client
    port: int
    grpc_port: int | None
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def start(self, command: str, **fields: Any) -> dict[str, Any]:
        """Starts a process, with any other field of the request."""
        return dict(ok(self.http.post("/process", json={"command": command, **fields})))

    def run(self, command: str, **fields: Any) -> dict[str, Any]:
        return self.start(command, waitForCompletion=True, **fields)

    def sh(self, command: str, **fields: Any) -> str:
        """The output of a command that must succeed."""
        done = self.run(command, **fields)
        assert done["exitCode"] == 0, done
        return str(done["stdout"])

    def get(self, path: str, **params: Any) -> Any:
        return ok(self.http.get(path, params=params))

    def crash(self) -> None:
        self.process.kill()
        self.process.wait(30)


def ok(response: httpx.Response) -> Any:
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.json() if response.content else None


def refused(response: httpx.Response, status: int, cause: str = "") -> None:
    """Checks for an error reply in the shape of both contracts."""
    assert response.status_code == status, f"{response.status_code} {response.text}"
    body = response.json()
    assert body["code"] and body["message"] == body["error"], body
    assert cause in body["error"], body


@contextmanager
def serve(
    *flags: object,
    prefix: Sequence[object] = (),
    binary: object = SANDKEEP,
    env: Mapping[str, object] | None = None,
    token: str | None = None,
    cwd: Path | None = None,
) -> Iterator[Daemon]:
    """Runs the daemon on a free loopback port, unless `flags` name one.

    `prefix` is a command to run it under, such as `chroot DIR`, and `binary` its path from there.
    `token` is only sent; the flag that demands it is the caller's to pass.
    """
    port = () if {"--port", "--rest-port", "-p", "-port"} & set(flags) else ("--port", 0)
    host = () if "--listen-host" in flags or not token else ("--listen-host", "127.0.0.1")
    with launch(
        *prefix, binary, "serve", *port, *host, *flags, env=env, token=token, cwd=cwd
    ) as it:
        yield it


@contextmanager
def launch(
    *argv: object,
    env: Mapping[str, object] | None = None,
    token: str | None = None,
    cwd: Path | None = None,
) -> Iterator[Daemon]:
    """Runs any command line that ends up serving the API, and ends it gracefully."""
    variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
    with (
        tempfile.NamedTemporaryFile("a", dir="/run", prefix="daemon-log-") as log,
        background(*argv, env=variables, cwd=cwd, stdout=log, stderr=log) as process,
    ):

        def announcement() -> str | None:
            text = Path(log.name).read_text(errors="replace")
            assert process.poll() is None, f"the daemon exited: {text}"
            return text if re.search(r"listening on http://\S+\n", text) else None

        text = eventually(announcement, 30)
        port = int(re.findall(r"listening on http://\S+:(\d+)", text)[0])
        grpc = [int(found) for found in re.findall(r"serving gRPC on \S+:(\d+)", text)]
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        base_url = f"http://127.0.0.1:{port}"
        # With `verify` the client would spend 20 ms on certificates that it never needs.
        with httpx.Client(
            base_url=base_url, headers=headers, timeout=60, trust_env=False, verify=False
        ) as http:
            daemon = Daemon(process, http, port, grpc[0] if grpc else None, Path(log.name))
            try:
                yield daemon
            finally:
                if "ERROR" in daemon.log:
                    print(daemon.log)
                http.close()
                process.terminate()
                try:
                    process.wait(5 * PATIENCE)
                except subprocess.TimeoutExpired:
                    pass  # A prefix may not pass the signal on; `background` then kills it.
        assert "panicked" not in daemon.log, daemon.log


def peak_memory(daemon: Daemon) -> int:
    """The daemon's highest resident size so far, in bytes."""
    return int(memory_mib(daemon.process.pid) * 2**20)


@contextmanager
def half_sent(daemon: Daemon, target: str, start: bytes, *headers: str) -> Iterator[socket.socket]:
    """A PUT whose body stops after `start`."""
    lines = [f"PUT {target} HTTP/1.1", "Host: localhost", "Content-Length: 99999999", *headers]
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=30) as client:
        client.sendall("\r\n".join([*lines, "", ""]).encode() + start)
        yield client


def open_files(daemon: Daemon, under: Path) -> list[str]:
    targets = map(os.path.realpath, Path(f"/proc/{daemon.process.pid}/fd").iterdir())
    return [target for target in targets if target.startswith(f"{under}/")]

"""A second host: a network namespace whose loopback leads to the cluster, through a relay that
can inject faults. The relay is a process of its own, since a test may block in the mount."""

import ctypes
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from harness import background, run
from harness.seaweed import Cluster

CLONE_NEWNET = 0x40000000
REFUSAL = b"HTTP/1.1 507 Insufficient Storage\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
PAGE = b"HTTP/1.1 200 OK\r\nContent-Length: 2000000\r\n\r\n" + b"<html>  " * 250_000
# How the path of StreamMutateEntry ends in HPACK's Huffman code. With 0xf7 the last letter is a z.
NEW_METHOD = bytes.fromhex("a2d48d25c1526cf5")
# For any call, and for transfers of data only: without TLS, gRPC has no checksum.
MISHAPS = ["stall", "reset", "noise", "truncation"], ["impostor", "flipped-bit"]


class Link:
    def __init__(self, relay: subprocess.Popen[Any]) -> None:
        self._relay = relay
        # Runs a command on that host.
        self.prefix = ("nsenter", f"--net={self._answer()}")

    def _answer(self) -> str:
        assert self._relay.stdout
        return str(self._relay.stdout.readline().strip())

    def fault(self, kind: str, argument: object = "") -> str:
        """Returns the fault that was in force. One of:

        - `none`, `delay SECONDS`, `refuse-uploads`.
        - `lose-answer TEXT` breaks the connection in place of the answer to the next request that
          contains TEXT.
        - `withhold TEXT` keeps that request from the server until the next fault is set.
        - `old-filer` misspells the method that 4.18 added, so that the filer does not know it.
        - `chaos SEED` lets one of MISHAPS befall every few requests.
        """
        print(kind, argument, file=self._relay.stdin, flush=True)
        return self._answer()

    def mishaps(self) -> Counter[str]:
        """Those that have struck so far."""
        return Counter(self.fault("count").split())

    @contextmanager
    def cut(self) -> Iterator[None]:
        run(*self.prefix, "ip", "link", "set", "lo", "down")
        try:
            yield
        finally:
            run(*self.prefix, "ip", "link", "set", "lo", "up")


@contextmanager
def link(cluster: Cluster, volumes: bool = True, also: Sequence[int] = ()) -> Iterator[Link]:
    ports = [cluster.filer_port, cluster.filer_port + 10_000, *also] + [
        cluster.volume_port
    ] * volumes
    argv = (sys.executable, "-m", "harness.seaweed_link", *ports)
    tests = __file__.rsplit("/", 2)[0]
    with background(
        *argv, cwd=tests, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as relay:
        yield Link(relay)


def flipped(data: bytes) -> bytes:
    return data[:-1] + bytes([data[-1] ^ 1])


class Relay:
    def __init__(self) -> None:
        self.kind, self.argument = "none", ""
        self.changed, self.random = threading.Event(), random.Random()
        self.struck: list[str] = []

    def order(self, line: str) -> str:
        kind, _, argument = line.rstrip("\n").partition(" ")
        before = self.kind
        if kind != "count":
            self.changed.set()
            self.changed, self.random = threading.Event(), random.Random(argument)
            self.argument, self.kind = argument, kind
        return " ".join(self.struck) if kind == "count" else before

    def serve(self, listener: socket.socket) -> None:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=self.connect, args=(client,), daemon=True).start()

    def connect(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(client.getsockname()) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(self, client, server)
            threading.Thread(target=connection.answers, daemon=True).start()
            try:
                while (data := client.recv(1 << 20)) and connection.forward(data):
                    pass
            finally:
                server.shutdown(socket.SHUT_RDWR)


class Connection:
    def __init__(self, relay: Relay, client: socket.socket, server: socket.socket) -> None:
        self.relay, self.client, self.server = relay, client, server
        self.carries_data = False
        # What befalls the next answer.
        self.mishap = ""

    def forward(self, data: bytes) -> bool:
        """Says whether the connection goes on."""
        relay, kind = self.relay, self.relay.kind
        self.carries_data |= data.startswith((b"PUT /", b"GET /"))
        if kind == "delay":
            time.sleep(float(relay.argument))
        elif kind == "old-filer" and NEW_METHOD in data:
            relay.struck.append(kind)
            data = data.replace(NEW_METHOD, NEW_METHOD[:-1] + b"\xf7")
        elif kind == "refuse-uploads" and data.startswith(b"PUT "):
            return self.impersonate(REFUSAL)
        elif kind in ("lose-answer", "withhold") and relay.argument.encode() in data:
            relay.kind, self.mishap = "none", "silence"
            if kind == "withhold":
                relay.changed.wait(120)
            self.server.sendall(data)
            time.sleep(0.3)
            self.client.shutdown(socket.SHUT_RDWR)
            return False
        # A lease whose answer is lost must run out first, which is too slow to do often.
        elif kind == "chaos" and len(data) > 50 and b"sandkeep:" not in data:
            choices = MISHAPS[0] + MISHAPS[1] * self.carries_data
            if relay.random.random() < (0.2 if self.carries_data else 0.1):
                self.mishap = relay.random.choice(choices)
            if self.mishap == "impostor" and data.startswith((b"PUT /", b"GET /")):
                relay.struck.append(self.mishap)
                return self.impersonate(PAGE)
            if self.mishap == "flipped-bit" and b" HTTP/1.1" not in data:
                relay.struck.append(self.mishap)
                data, self.mishap = flipped(data), ""
        self.server.sendall(data)
        return True

    def impersonate(self, answer: bytes) -> bool:
        def drain() -> None:
            with suppress(OSError):
                while self.client.recv(1 << 20):
                    pass

        drainer = threading.Thread(target=drain, daemon=True)
        drainer.start()
        with suppress(OSError):
            self.client.sendall(answer)
            self.client.shutdown(socket.SHUT_WR)
        drainer.join()
        return False

    def answers(self) -> None:
        with suppress(OSError):
            while data := self.server.recv(1 << 20):
                if self.mishap != "silence" and not self.answer(data):
                    break
        with suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)

    def answer(self, data: bytes) -> bool:
        """Says whether the connection goes on."""
        mishap, self.mishap, chance = self.mishap, "", self.relay.random
        if mishap == "stall":
            time.sleep(chance.uniform(0, 0.1))
        elif mishap == "reset":
            data = b""
            self.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif mishap == "noise":
            data = chance.randbytes(len(data))
        elif mishap == "truncation":
            data = data[: chance.randrange(len(data))]
        elif mishap == "flipped-bit" and data.startswith(b"HTTP/1.1 200") and data[-1] != 10:
            data = flipped(data)
        else:
            mishap = ""
        self.relay.struck += [mishap] * bool(mishap)
        self.client.sendall(data)
        return mishap in ("", "stall", "flipped-bit")


def main() -> None:
    relay, listeners, listening = Relay(), [], threading.Event()

    def be_the_other_host() -> None:
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        run("ip", "link", "set", "lo", "up")
        listeners.extend(socket.create_server(("127.0.0.1", int(port))) for port in sys.argv[1:])
        listening.set()
        threading.Event().wait()

    host = threading.Thread(target=be_the_other_host, daemon=True)
    host.start()
    assert listening.wait(30)
    for listener in listeners:
        threading.Thread(target=relay.serve, args=(listener,), daemon=True).start()
    print(f"/proc/{host.native_id}/ns/net", flush=True)
    for line in sys.stdin:
        print(relay.order(line), flush=True)


if __name__ == "__main__":
    main()

"""The calls to SeaweedFS's servers that no client can skip.

The requests are encoded beforehand and sent on bare sockets, as a client library in Python would
be slower than the servers.
"""

import multiprocessing
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from drives.clients import BUCKET
from harness import run
from harness.seaweed import Cluster

CHUNK = 4 << 20
DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
WIDE_WINDOW = (4).to_bytes(2) + (1 << 30).to_bytes(4)

Job = Callable[[], object]


def connect(port: int) -> socket.socket:
    server = socket.create_connection(("127.0.0.1", port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server


def frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return len(body).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + body


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number: int, value: bytes) -> bytes:
    return bytes([number << 3 | 2]) + varint(len(value)) + value


def filer_calls(cluster: Cluster, method: str, paths: Sequence[str], more: bytes = b"") -> Job:
    """One gRPC request for each path of the drive, each awaited before the next.

    The requests of `StreamMutateEntry` are deletions, and share one call.
    """
    is_stream = method == "StreamMutateEntry"
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "filer",
        ":path": f"/filer_pb.SeaweedFiler/{method}",
        "content-type": "application/grpc",
    }
    # HPACK: the first request adds the fields to the table, and the others refer to them.
    head = b"".join(
        b"\x40%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
        for name, value in fields.items()
    )
    requests = []
    for number, path in enumerate(paths):
        directory, _, name = f"{BUCKET}/{path}".rpartition("/")
        message = field(1, directory.encode()) + field(2, name.encode()) + more
        message, call = (field(4, message), 1) if is_stream else (message, 2 * number + 1)
        opening = b"" if is_stream and number else frame(HEADERS, END_HEADERS, call, head)
        last = 0 if is_stream else END_STREAM
        requests.append(opening + frame(DATA, last, call, len(message).to_bytes(5) + message))
        head = bytes(range(0x80 + 61 + len(fields), 0x80 + 61, -1))

    def job() -> None:
        with connect(cluster.filer_port + 10_000) as server, server.makefile("rb") as answers:
            server.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, WIDE_WINDOW))
            owed = frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))
            for request in requests:
                server.sendall(owed + request)
                owed, answered, kind, flags = b"", False, DATA, 0
                while not (kind == HEADERS and flags & END_STREAM or is_stream and answered):
                    start = answers.read(9)
                    body, kind, flags = answers.read(int.from_bytes(start[:3])), start[3], start[4]
                    answered |= kind == DATA
                    if kind in (SETTINGS, PING) and not flags & ACK:
                        owed += frame(kind, ACK, 0, body if kind == PING else b"")
                assert answered, f"{method} failed: {body!r}"

    return job


def blobs_of(cluster: Cluster, paths: Sequence[str]) -> list[str]:
    """The file ids of these files' chunks."""
    found = {}
    with httpx.Client(trust_env=False, headers={"Accept": "application/json"}) as http:
        for directory in {f"{BUCKET}/{path}".rpartition("/")[0] for path in paths}:
            listing = http.get(f"{cluster.filer_url}{directory}/", params={"limit": 100_000})
            for entry in listing.json()["Entries"]:
                found[entry["FullPath"]] = [chunk["file_id"] for chunk in entry.get("chunks", ())]
    return [blob for path in paths for blob in found[f"{BUCKET}/{path}"]]


def download(cluster: Cluster, blobs: Sequence[str]) -> None:
    buffer = memoryview(bytearray(2 * CHUNK))
    with connect(cluster.volume_port) as server:
        for blob in blobs:
            server.sendall(f"GET /{blob} HTTP/1.1\r\nHost: volume\r\n\r\n".encode())
            head, _, start = server.recv(4096).partition(b"\r\n\r\n")
            assert b" 200 " in head, head
            rest = int(head.split(b"Content-Length: ")[1].split()[0]) - len(start)
            assert not rest or server.recv_into(buffer, rest, socket.MSG_WAITALL) == rest


def listing(cluster: Cluster, directories: Sequence[str], limit: int = 1 << 20) -> Job:
    """Each directory once, with a prefix that every name has."""
    paths = [f"{it}/" for it in directories]
    return filer_calls(cluster, "ListEntries", paths, b"\x28" + varint(limit))


def read_small(cluster: Cluster, files: Sequence[str]) -> Job:
    """A lookup for each open, as close-to-open needs, while another process fetches the data."""
    blobs, lookups = blobs_of(cluster, files), filer_calls(cluster, "LookupDirectoryEntry", files)

    def job() -> None:
        fetcher = multiprocessing.Process(target=download, args=(cluster, blobs))
        fetcher.start()
        lookups()
        fetcher.join()
        assert fetcher.exitcode == 0

    return job


def remove(cluster: Cluster, paths: Sequence[str]) -> Job:
    with_data = b"\x20\x01"
    return filer_calls(cluster, "StreamMutateEntry", paths, with_data)


def read_large(cluster: Cluster, path: str, copy: Path) -> Job:
    """The chunks on three connections, while the reader copies as much out of memory."""
    blobs = blobs_of(cluster, [path])

    def job() -> None:
        with ThreadPoolExecutor(3) as pool:
            fetches = pool.map(lambda first: download(cluster, blobs[first::3]), range(3))
            run("dd", f"if={copy}", "of=/dev/null", "bs=1M")
            list(fetches)

    return job


def write_large(cluster: Cluster, source: Path) -> Job:
    """The chunks, four at a time, each synced."""
    assign = f"http://127.0.0.1:{cluster.master_port}/dir/assign?collection=drv-data&count=8"
    count = source.stat().st_size // CHUNK
    with httpx.Client(trust_env=False) as http:
        ranges = [http.get(assign).json()["fid"] for _ in range(count // 8)]

    def upload(number: int) -> None:
        target = f"/{ranges[number // 8]}_{number % 8}?fsync=true"
        headers = f"Content-Type: application/octet-stream\r\nContent-Length: {CHUNK}"
        with connect(cluster.volume_port) as server, open(source, "rb") as file:
            server.sendall(f"PUT {target} HTTP/1.0\r\n{headers}\r\n\r\n".encode())
            server.sendfile(file, number * CHUNK, CHUNK)
            assert b" 201 " in server.recv(4096)

    def job() -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(upload, range(count)))

    return job

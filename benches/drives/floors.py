"""The calls to SeaweedFS's servers that no client can skip.

The requests are encoded beforehand and sent on bare sockets, as a client library in Python would
be slower than the servers.
"""

import multiprocessing
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from drives.clients import BUCKET
from drives.inputs import Tree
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


def naming(path: str) -> bytes:
    """The start of a request about a path of the drive."""
    directory, _, name = f"{BUCKET}/{path}".rpartition("/")
    return field(1, directory.encode()) + field(2, name.encode())


def storing(path: str, is_directory: bool, mtime: int = 1) -> bytes:
    """The start of a request that carries the least that an entry can have."""
    directory, _, name = f"{BUCKET}/{path}".rpartition("/")
    attributes = b"\x10" + varint(mtime) + b"\x18" + varint(is_directory << 31 | 0o755)
    entry = field(1, name.encode()) + bytes([0x10, is_directory]) + field(4, attributes)
    return field(1, directory.encode()) + field(2, entry)


def filer_calls(cluster: Cluster, method: str, messages: Iterable[bytes]) -> Job:
    """gRPC requests, each awaited before the next. Those of `StreamMutateEntry` share one call."""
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
    for number, message in enumerate(messages):
        call = 1 if is_stream else 2 * number + 1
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
    messages = (naming(f"{it}/") + b"\x28" + varint(limit) for it in directories)
    return filer_calls(cluster, "ListEntries", messages)


def read_small(cluster: Cluster, files: Sequence[str]) -> Job:
    """A lookup for each open, as close-to-open needs, while another process fetches the data."""
    blobs = blobs_of(cluster, files)
    lookups = filer_calls(cluster, "LookupDirectoryEntry", map(naming, files))

    def job() -> None:
        fetcher = multiprocessing.Process(target=download, args=(cluster, blobs))
        fetcher.start()
        lookups()
        fetcher.join()
        assert fetcher.exitcode == 0

    return job


def remove(cluster: Cluster, paths: Sequence[str]) -> Job:
    with_data = b"\x20\x01"
    deletions = (field(4, naming(it) + with_data) for it in paths)
    return filer_calls(cluster, "StreamMutateEntry", deletions)


def assign(cluster: Cluster, count: int, ranges: int = 1) -> list[str]:
    """File ids, in ranges of `count` that each lie on one volume."""
    url = f"http://127.0.0.1:{cluster.master_port}/dir/assign?collection=drv-data&count={count}"
    with httpx.Client(trust_env=False) as http:
        firsts = [http.get(url).json()["fid"] for _ in range(ranges)]
    return [f"{first}_{number}" for first in firsts for number in range(count)]


def put_head(target: str, length: int) -> bytes:
    headers = f"Host: volume\r\nContent-Type: application/octet-stream\r\nContent-Length: {length}"
    return f"PUT /{target} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def create(cluster: Cluster, tree: Tree, directories: Sequence[str]) -> Job:
    """Each file's last chunk and its entry, for which its `close` waits, and an update for each of
    a directory's owner, mode and time."""
    data, is_directory = memoryview(os.urandom(CHUNK)), set(directories).__contains__
    lengths = [size % CHUNK for size in tree.sizes if size % CHUNK]
    blobs, exclusive, parent_is_known = assign(cluster, len(lengths)), b"\x18\x01", b"\x30\x01"
    made = (storing(it, is_directory(it)) + exclusive + parent_is_known for it in tree.entries)
    entries = filer_calls(cluster, "StreamMutateEntry", (field(2, it) for it in made))
    changed = (storing(it, True, mtime) for it in directories for mtime in (2, 3, 4))
    updates = filer_calls(cluster, "UpdateEntry", changed)

    def job() -> None:
        with connect(cluster.volume_port) as server:
            for blob, length in zip(blobs, lengths, strict=True):
                server.sendmsg([put_head(blob, length), data[:length]])
                assert b" 201 " in server.recv(4096)
        entries()
        updates()

    return job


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
    count = source.stat().st_size // CHUNK
    blobs = assign(cluster, 8, ranges=count // 8)

    def upload(number: int) -> None:
        with connect(cluster.volume_port) as server, open(source, "rb") as file:
            server.sendall(put_head(f"{blobs[number]}?fsync=true", CHUNK))
            server.sendfile(file, number * CHUNK, CHUNK)
            assert b" 201 " in server.recv(4096)

    def job() -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(upload, range(count)))

    return job

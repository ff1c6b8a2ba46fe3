"""The floors of a large file in SeaweedFS: the transfers of its chunks, on bare sockets."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from harness import run
from harness.seaweed import Cluster

BUCKET = "/buckets/drv-data"
CHUNK = 4 << 20

Job = Callable[[], object]


def connect(port: int) -> socket.socket:
    server = socket.create_connection(("127.0.0.1", port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server


def blobs_of(cluster: Cluster, name: str) -> list[str]:
    """The file ids of a file's chunks."""
    with httpx.Client(trust_env=False) as http:
        entry = http.get(f"{cluster.filer_url}{BUCKET}/{name}?metadata=true").json()
    return [chunk["file_id"] for chunk in entry["chunks"]]


def download(cluster: Cluster, blobs: Sequence[str]) -> None:
    buffer = memoryview(bytearray(2 * CHUNK))
    with connect(cluster.volume_port) as server:
        for blob in blobs:
            server.sendall(f"GET /{blob} HTTP/1.1\r\nHost: volume\r\n\r\n".encode())
            head, _, start = server.recv(4096).partition(b"\r\n\r\n")
            assert b" 200 " in head, head
            rest = int(head.split(b"Content-Length: ")[1].split()[0]) - len(start)
            assert not rest or server.recv_into(buffer, rest, socket.MSG_WAITALL) == rest


def assign(cluster: Cluster, count: int, ranges: int = 1) -> list[str]:
    """The first file ids of ranges that each lie on one volume."""
    url = f"http://127.0.0.1:{cluster.master_port}/dir/assign?collection=drv-data&count={count}"
    with httpx.Client(trust_env=False) as http:
        return [http.get(url).json()["fid"] for _ in range(ranges)]


def put_head(target: str, length: int) -> bytes:
    headers = f"Host: volume\r\nContent-Type: application/octet-stream\r\nContent-Length: {length}"
    return f"PUT /{target} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


def read_large(cluster: Cluster, path: str, copy: Path) -> Job:
    """The chunks on three connections, while the reader copies as much out of memory."""
    blobs = blobs_of(cluster, path)

    def job() -> None:
        with ThreadPoolExecutor(3) as pool:
            fetches = pool.map(lambda first: download(cluster, blobs[first::3]), range(3))
            run("dd", f"if={copy}", "of=/dev/null", "bs=1M")
            list(fetches)

    return job


def write_large(cluster: Cluster, source: Path) -> Job:
    """The chunks, four at a time, each synced."""
    count = source.stat().st_size // CHUNK
    blobs = [f"{first}_{step}" for first in assign(cluster, 8, count // 8) for step in range(8)]

    def upload(number: int) -> None:
        with connect(cluster.volume_port) as server, open(source, "rb") as file:
            server.sendall(put_head(f"{blobs[number]}?fsync=true", CHUNK))
            server.sendfile(file, number * CHUNK, CHUNK)
            assert b" 201 " in server.recv(4096)

    def job() -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(upload, range(count)))

    return job

"""A stock SeaweedFS cluster on loopback, and `weed mount` as a second client of it."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness import background, eventually, is_listening, run

# Below the range that the kernel hands out, also with 10,000 added for gRPC.
_first_ports = iter(range(11_000, 20_000, 10))


class Cluster:
    """The filer is a process of its own, so that it can be restarted."""

    def __init__(self, home: Path, stack: ExitStack, filer_flags: Sequence[str]) -> None:
        self.home, self._stack, self._filer_flags = home, stack, filer_flags
        first = next(_first_ports)
        self.master_port, self.volume_port, self.filer_port, self.s3_port = range(first, first + 4)
        self.store = f"seaweedfs://127.0.0.1:{self.filer_port}"
        self.filer_url = f"http://127.0.0.1:{self.filer_port}"
        self.s3_url = f"http://127.0.0.1:{self.s3_port}"
        stack.callback(self._remove_sockets)
        self._start_server()
        self.start_filer()

    def _start_server(self) -> None:
        self.server = self._start(
            "server",
            f"-dir={self.home}",
            f"-master.port={self.master_port}",
            "-master.peers=none",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=1024",
            f"-volume.port={self.volume_port}",
            "-volume.max=200",
            "-volume.minFreeSpace=0",
            "-volume.preStopSeconds=0",
        )

    def move_volume_server(self) -> None:
        """Starts it again on the same data, at another address."""
        self.server.kill()
        self.server.wait(30)
        self.volume_port = self.s3_port + 1
        self._start_server()

    def _start(self, command: str, *flags: str) -> subprocess.Popen[Any]:
        log = self._stack.enter_context((self.home / f"{command}.log").open("a"))
        argv = ("weed", "-logtostderr", command, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *flags)
        return self._stack.enter_context(background(*argv, cwd=self.home, stdout=log, stderr=log))

    def _remove_sockets(self) -> None:
        for port in range(self.master_port, self.s3_port + 2):
            for number in (port, port + 10_000):
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    leftover.unlink(missing_ok=True)

    def start_filer(self) -> None:
        self.filer = self._start(
            "filer",
            f"-port={self.filer_port}",
            f"-master=127.0.0.1:{self.master_port}",
            f"-defaultStoreDir={self.home}",
            "-s3",
            f"-s3.port={self.s3_port}",
            "-s3.ip.bind=127.0.0.1",
            "-s3.port.iceberg=0",
            "-s3.iam=false",
            *self._filer_flags,
        )

    def kill_filer(self) -> None:
        self.filer.kill()
        self.filer.wait(30)

    def ready(self) -> "Cluster":
        ports = (self.filer_port + 10_000, self.volume_port, self.s3_port)
        eventually(lambda: all(map(is_listening, ports)), 90)
        return self

    @contextmanager
    def weed_mount(self, path: str, target: Path, *flags: str) -> Iterator[subprocess.Popen[Any]]:
        target.mkdir(exist_ok=True)
        cache = target.with_name(f"{target.name}-cache")
        cache.mkdir(exist_ok=True)
        argv = (
            *("weed", "-logtostderr", "mount", f"-filer=127.0.0.1:{self.filer_port}"),
            *(f"-filer.path={path}", f"-dir={target}", f"-cacheDir={cache}"),
            *(f"-localSocket={cache}/control", *flags),
        )
        with background(
            *argv, cwd=self.home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                eventually(lambda: os.path.ismount(target), 30)
                yield process
            finally:
                run("umount", "--lazy", target, check=False)


@contextmanager
def cluster(home: Path, *filer_flags: str) -> Iterator[Cluster]:
    """Starts one without waiting for it. It reads `home/security.toml` if there is one."""
    home.mkdir(exist_ok=True)
    with ExitStack() as stack:
        yield Cluster(home, stack, filer_flags)


def secure(home: Path) -> Path:
    """Writes a `security.toml` that turns on mutual TLS, HTTPS and every kind of JWT."""
    home.mkdir(exist_ok=True)
    new = (
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    )
    run(*new, "-subj", "/CN=ca", "-keyout", "ca.key", "-out", "ca.crt", cwd=home)
    run(
        *(*new, "-subj", "/CN=node", "-CA", "ca.crt", "-CAkey", "ca.key"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
        *("-keyout", "node.key", "-out", "node.crt"),
        cwd=home,
    )
    pair, ca = f'cert = "{home}/node.crt"\nkey = "{home}/node.key"\n', f'ca = "{home}/ca.crt"\n'
    tables = {
        **{
            f"jwt.{use}": f'key = "{os.urandom(16).hex()}"\n'
            for use in ("signing", "signing.read", "filer_signing")
        },
        "grpc": ca,
        **{f"grpc.{role}": pair for role in ("master", "volume", "filer", "s3", "client")},
        "https.client": f"enabled = true\n{pair}{ca}",
        **{f"https.{role}": pair + ca for role in ("volume", "filer")},
    }
    file = home / "security.toml"
    file.write_text("".join(f"[{name}]\n{body}" for name, body in tables.items()))
    return file

"""The images, overlays and stores that the snapshot benchmarks share."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness import SANDKEEP, run, sh
from harness.daemon import Daemon, ok
from harness.overlay import Overlay, Site, add_busybox, pack
from harness.s3 import S3
from measure import Sample
from workloads import DEPS, HOME, SCRIPTS

TAR = "tar --xattrs '--xattrs-include=*' --sparse --format=pax --numeric-owner"
CHANGES = SCRIPTS | {"edit": "files=(usr/0/lodash/*.js); echo // | tee -a ${files[@]:0:200}"}


def image(name: str, *sources: Path) -> Path:
    """An EROFS file with busybox, and with `sources` as /usr/0, /usr/1 and so on. It is kept."""
    kept = HOME / f"{name}.erofs"
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir="/run") as scratch:
            tree = Path(scratch, name)
            (tree / "usr").mkdir(parents=True)
            add_busybox(tree)
            for number, source in enumerate(sources):
                place = tree / f"usr/{number}" / ("" if source == DEPS else source.name)
                place.parent.mkdir(exist_ok=True)
                run("cp", "-a", source, place)
            run("mv", pack(tree), kept)
    return kept


@dataclass
class Setting:
    site: Site
    image: Path
    s3: S3
    # The same store, through the slow link.
    far: S3
    rounds: int
    # What the last round left, to be cleared off the clock.
    leftovers: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def apart(self) -> Iterator[Site]:
        """A site whose memory is freed at the end of the block."""
        with ExitStack() as stack:
            yield Site(Site(self.site.base, stack, self.site.numbers).tmpfs("size=100%"), stack)

    def changed(self, site: Site, workload: str) -> Overlay:
        overlay = site.overlay(self.image, storage=site.tmpfs("size=100%"))
        sh(CHANGES[workload], overlay.root, timeout=600)
        return overlay

    def fresh_target(self) -> None:
        self.leftovers.close()
        # Without stable inode numbers for directories, GNU tar fails.
        site = self.leftovers.enter_context(self.apart())
        self.target = site.overlay(self.image, options="xino=on")

    def first_command(self, *flags: object, script: str = "echo ready") -> int:
        """Returns the id of `run` when the command has printed its first line."""
        words = ("sh", "-ec", f"{script}; cat")
        argv = (SANDKEEP, "run", "--image", self.image, *flags, "--", *words)
        pipe = subprocess.PIPE
        process = subprocess.Popen([str(it) for it in argv], stdin=pipe, stdout=pipe)
        self.leftovers.callback(process.communicate, timeout=120)
        assert process.stdout and process.stdout.readline()
        return process.pid


def floor(*argv: object) -> Sample:
    return Sample(float(run(os.environ["FLOOR"], *argv, timeout=600).stdout.split()[-1]))


def export(daemon: Daemon, **request: object) -> dict[str, float]:
    return dict(ok(daemon.http.post("/archive/export", json=request, timeout=600)))


def pid_of(daemon: Daemon) -> Callable[[], list[int]]:
    return lambda: [daemon.process.pid]

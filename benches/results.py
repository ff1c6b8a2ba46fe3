"""The rows of the speed table. Each is printed as it is measured, and kept for `publish`."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from measure import Sample

# A row that misses its target counts as finished when it is this close to its floor.
NEAR_FLOOR = 1.15
HEADER = "| Job | sandkeep | CPU | Memory | Peer | Speed-up | Target | |\n" + "|---" * 8 + "|"


@dataclass
class Row:
    section: str
    job: str
    cells: list[str]
    # "met", "at the floor", "missed", or empty for a row without a target.
    verdict: str
    speedup: float | None = None
    target: float | None = None

    def __str__(self) -> str:
        verdict = "**missed**" if self.verdict == "missed" else self.verdict
        return f"| {' | '.join([self.job, *self.cells, verdict])} |"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(ms: float | None) -> str:
    return "" if ms is None else f"{figure(ms)} ms" if ms >= 0.1 else f"{figure(ms * 1000)} µs"


def times(ratio: float) -> str:
    return f"{ratio:.0f}×" if ratio >= 20 else f"{ratio:.2f}×"


def beside_floor(ms: float, floor: Sample, goal: str) -> tuple[str, str]:
    """The verdict and the target's cell, for a time that misses its target."""
    # A floor that comes out far above us was disturbed, and proves nothing.
    is_near = 1 / NEAR_FLOOR <= ms / floor.ms <= NEAR_FLOOR
    return "at the floor" if is_near else "missed", f"{goal}, floor {duration(floor.ms)}"


def kept() -> Path:
    return Path(os.environ["SANDKEEP_RESULTS"])


@dataclass
class Section:
    title: str

    def compare(
        self,
        job: str,
        ours: Sample,
        peer: str,
        theirs: Sample,
        target: float | None = None,
        floor: Sample | None = None,
        or_floor: bool = False,
    ) -> None:
        """`target` is the least speed-up. `floor` is the cost of the work that nothing can skip.

        With `or_floor`, being as fast as that meets the target too."""
        speedup, verdict, goal = theirs.ms / ours.ms, "", f"{target:.3g}×" if target else ""
        if target:
            verdict = "met" if speedup >= target else "missed"
        if floor and verdict == "missed":
            verdict, goal = beside_floor(ours.ms, floor, goal + " or the floor" * or_floor)
            verdict = "met" if or_floor and ours.ms <= floor.ms else verdict
        memory = f"{figure(ours.peak_mib)} MiB" if ours.peak_mib else ""
        costs = [duration(ours.ms), duration(ours.cpu_ms), memory]
        cells = [*costs, f"{peer}: {duration(theirs.ms)}", times(speedup), goal]
        self.add(Row(self.title, job, cells, verdict, speedup, target))

    def value(
        self,
        job: str,
        value: float,
        unit: str,
        at_most: float | None = None,
        at_least: float | None = None,
        peer: str = "",
        floor: Sample | None = None,
    ) -> None:
        """A figure whose target is absolute. `peer` is text, such as "weed mount: 590 MiB"."""
        verdict = goal = ""
        if at_most is not None:
            verdict, goal = "met" if value <= at_most else "missed", f"≤ {figure(at_most)} {unit}"
        if at_least is not None:
            verdict, goal = "met" if value >= at_least else "missed", f"≥ {figure(at_least)} {unit}"
        if floor and verdict == "missed":
            verdict, goal = beside_floor(value, floor, goal)
        self.add(Row(self.title, job, [f"{figure(value)} {unit}", "", "", peer, "", goal], verdict))

    def add(self, row: Row) -> None:
        print(row, flush=True)
        with kept().open("a") as file:
            print(json.dumps(asdict(row)), file=file)


def latest() -> list[Row]:
    """The last measurement of each row, in the order of the first."""
    rows = (Row(**json.loads(line)) for line in kept().read_text().splitlines())
    return list({(row.section, row.job): row for row in rows}.values())

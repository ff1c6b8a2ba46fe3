"""Writes the latest results into docs/speed.md, below its marker, and draws docs/speed.svg."""

from collections import Counter

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from harness import REPO
from results import HEADER, Row, latest

PAGE, CHART = REPO / "docs/speed.md", REPO / "docs/speed.svg"
MARKER = "<!-- benches/run publish writes all that follows. -->\n"
COLOURS = {"met": "#2a7f62", "at the floor": "#4a7ebb", "missed": "#d1603d"}


def by_section(rows: list[Row]) -> dict[str, list[Row]]:
    return {row.section: [it for it in rows if it.section == row.section] for row in rows}


def draw(rows: list[Row]) -> None:
    """A bar from the peer's speed to ours, and a tick at the target."""
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 8})
    sections = by_section([row for row in rows if row.target])
    lines = sum(len(it) + 1.5 for it in sections.values())
    figure = Figure(figsize=(9, 0.17 * lines + 0.9), layout="constrained")
    axes, line = figure.subplots(), 0.0
    labels: dict[float, str] = {}
    for title, section in sections.items():
        labels[line := line + 1.5] = title
        for row in section:
            assert row.speedup and row.target
            labels[line := line + 1] = row.job.replace("`", "")
            axes.barh(line, row.speedup - 1, left=1, height=0.7, color=COLOURS[row.verdict])
            axes.plot(row.target, line, marker="|", color="black", markersize=8)
    axes.set_yticks(list(labels), list(labels.values()))
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in sections else "normal")
    axes.set(xscale="log", ylim=(line + 1, 0.5), xlabel="Speed-up on the peer")
    ticks = [0.5, 1, 2, 4, 10, 30, 100, 300]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.tick_params(axis="x", top=True, labeltop=True)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.88")
    axes.set_axisbelow(True)
    keys = [Line2D([], [], color=it, linewidth=6, label=name) for name, it in COLOURS.items()]
    keys.append(Line2D([], [], color="black", marker="|", linestyle="", label="target"))
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    rows = latest()
    draw(rows)
    counts = Counter(row.verdict for row in rows if row.verdict)
    parts = [
        (
            f"Of {counts.total()} rows with a target, {counts['met']} meet it, "
            f"{counts['at the floor']} are at the floor, and {counts['missed']} miss it."
        ),
        f"![Speed-ups beside their targets]({CHART.name})",
    ]
    for title, section in by_section(rows).items():
        parts += [f"### {title}", "\n".join([HEADER, *map(str, section)])]
    method = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text(method + MARKER + "\n" + "\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()

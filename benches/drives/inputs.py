"""Trees of small files, each as a tar archive."""

from dataclasses import dataclass
from pathlib import Path

from harness import sh
from workloads import DEPS, HOME

# What each is called, and a script that fills the current directory with it. Most are slices of
# the shared workloads, because `weed mount` needs seconds for every thousand files.
TREES = {
    "npm": ("two npm packages", f"cp -a {DEPS}/{{date-fns,lodash}} ."),
    "venv": ("numpy from a venv", f"cp -a {HOME}/venv/lib/*/site-packages/numpy ."),
    "target": ("a Rust target folder", f"cp -a {HOME}/target/. ."),
    "git": (
        "a git checkout",
        f"""cp -a {HOME}/git/{{tokio,rustix}} .; git init -q; git add -Af
        git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm sources
        git repack -qad""",
    ),
    "flat": ("one flat directory", "seq 20000 | split -l1 -a6 -d - entry-"),
    "flat-x10": ("one flat directory", "seq 200000 | split -l1 -a6 -d - entry-"),
    "deps": ("a whole node_modules", f"cp -a {DEPS}/. ."),
}


@dataclass
class Tree:
    title: str
    archive: Path
    files: list[str]
    # Each directory comes after what it holds.
    entries: list[str]
    # Of the files.
    sizes: list[int]


def tree(name: str, scratch: Path) -> Tree:
    title, fill = TREES[name]
    sh(f"mkdir tree; (cd tree; {fill}); tar -cf {name}.tar tree", scratch)
    files, entries = (
        sh(f"find tree {test}", scratch).splitlines() for test in ("-type f", "-depth")
    )
    sizes = [(scratch / file).stat().st_size for file in files]
    sh("rm -r tree", scratch)
    title += f", {len(entries):,} entries"
    return Tree(title, scratch / f"{name}.tar", files, entries, sizes)

"""The three searches beside ripgrep and fd, on each workload."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from api.client import connection, encode, encode_tool_call, exchange, serve_in, served
from harness import mounted, run, sh
from measure import Contender, command, race
from results import Section
from workloads import SCRIPTS, forget_cache

SECTION = Section("API: searches")
FUZZY_TARGET = 1 / 1.5
# What MCP's searches skip, beside hidden names.
SKIPPED = "node_modules vendor dist build target __pycache__ coverage".split()


@dataclass
class Search:
    job: str
    request: bytes
    peer: str
    argv: tuple[object, ...]
    target: float = 1
    # Whether the peer prints one line for each of our matches.
    is_comparable: bool = True


def over_rest(title: str, root: Path, text: str, glob: str = "", letters: str = "") -> list[Search]:
    def request(route: str, **options: object) -> bytes:
        everything = {"maxResults": 0, "excludeDirs": "", "excludeHidden": "false"}
        return encode(f"/filesystem-{route}/{root}?{urlencode(everything | options)}")

    rg = ("rg", "-uuu", "-Fia", "-Enone", "-n", "-M4096", text, root)
    fd = ("fd", "-HIs", "-tf", "-tl", "-g", glob, root)
    fuzzy, listing = request("search", query=letters, maxResults=20), ("fd", "-HI", ".", root)
    return [
        Search(f"content search, {title}", request("content-search", query=text), "`rg`", rg),
        Search(f"find, {title}", request("find", patterns=glob), "`fd -g`", fd),
        Search(f"fuzzy search, {title}", fuzzy, "`fd`", listing, FUZZY_TARGET, False),
    ][: 3 if glob else 1]


def over_mcp(title: str, root: Path, pattern: str, letters: str) -> list[Search]:
    grep = encode_tool_call("codegenGrepSearch", query=pattern)
    fuzzy = encode_tool_call("codegenFileSearch", query=letters)
    rg = ("rg", "-uin", *(f"-g!{name}/" for name in SKIPPED), pattern, root)
    fd = ("fd", "-I", *(f"-E{name}/" for name in SKIPPED), ".", root)
    return [
        Search(f"content search, {title}", grep, "`rg`", rg),
        Search(f"fuzzy search, {title}", fuzzy, "`fd`", fd, FUZZY_TARGET, False),
    ]


def compare(
    work: Path, searches: list[Search], rounds: int, prepare: Callable[[], object] = lambda: None
) -> None:
    with serve_in(work) as daemon, connection(daemon.port) as client:
        for search in searches:
            call = partial(exchange, client, search.request)
            reply = json.loads(call())
            found = reply.get("result", {}).get("structuredContent", reply)["matches"]
            assert found, search.job
            if search.is_comparable:
                lines = run(*search.argv, text=False).stdout.count(b"\n")
                assert len(found) == lines, f"{search.job}: {len(found)}, the peer {lines}"
            peer = Contender("peer", command(*search.argv), prepare)
            costs = race(served(daemon, call, prepare), peer, rounds=rounds)
            SECTION.compare(search.job, costs["ours"], search.peer, costs["peer"], search.target)


# A text, a glob and some letters to look for.
QUERIES = {
    "deps": ("useLayoutEffect", "*.json", "iconsadd"),
    "venv": ("deprecationwarning", "*.pyi", "sparselinalg"),
    "git": ("unreachable!", "*.toml", "tokiofsread"),
    "target": ("panicked", "*.rmeta", "libserde"),
    "flat": ("12345", "*7", "e1234"),
    "big": ("abcd",),
}


def workload(name: str, work: Path) -> None:
    sh(SCRIPTS[name], work)
    if name == "big":
        # One random gibibyte in fifty lacks the text.
        sh("echo abcd >>0", work)
    searches = over_rest(f"Blaxel, {name}", work, *QUERIES[name])
    if name == "git":
        searches += over_mcp("MCP, git", work, r"fn \w+_sparse_\w+\(", "tokiofsread")
    compare(work, searches, 9)


def ten_times(work: Path) -> None:
    sh(f"{SCRIPTS['deps']}; seq 9 | xargs -P2 -n1 cp -al node_modules", work)
    compare(work, over_rest("Blaxel, deps ten times", work, *QUERIES["deps"]), 3)


def cold(work: Path) -> None:
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as image:
        run("mkfs.ext4", "-qF", image.name, "2G")
        with mounted(work / "disk", "-o", "loop", image.name) as disk:
            sh(SCRIPTS["venv"], disk)
            searches = over_rest("Blaxel, venv on cold ext4", disk, *QUERIES["venv"])
            compare(work, searches, 3, partial(forget_cache, disk))


PARTS: dict[str, Callable[[Path], None]] = {name: partial(workload, name) for name in QUERIES}
PARTS |= {"deps-x10": ten_times, "cold": cold}

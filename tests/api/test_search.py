"""The three searches, checked against plain Python."""

import fnmatch
import random
import socket

import pytest

from harness import eventually, run, sh
from harness.daemon import open_files, peak_memory, refused, serve

FIND, FUZZY, GREP = "/filesystem-find/", "/filesystem-search/", "/filesystem-content-search/"


def paths(daemon, route, **options):
    reply = daemon.get(route, **options)
    assert reply["total"] == len(reply["matches"])
    return [match["path"] for match in reply["matches"]]


@pytest.fixture
def tree(work):
    """Random files, in the order of a lexical walk."""
    generator, files = random.Random(4), {}
    words = [b"needle", b"NeeDLE", b"needl", b"\n", b"\n", b"\r\n", b"\0", b"hay " * 20]
    for number in range(1200):
        dirs = generator.choices(["a", "a-b", "a.b", "b", "é"], k=generator.randrange(4))
        count = 12_000 if number % 200 == 0 else generator.randrange(6)
        files["/".join([*dirs, f"f{number}.{generator.choice('ch')}"])] = b"".join(
            generator.choices(words, k=count)
        )
    for name, data in files.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_bytes(data)
    return dict(sorted(files.items(), key=lambda item: item[0].encode().split(b"/")))


def test_find_returns_the_first_in_lexical_order(daemon, tree):
    assert paths(daemon, FIND) == list(tree)[:20]
    assert paths(daemon, FIND, maxResults=0) == list(tree)
    assert paths(daemon, FIND, maxResults=1100) == list(tree)[:1100]
    matching = [
        name
        for name in tree
        if fnmatch.fnmatch(name.split("/")[-1], "f1*.c") or name.endswith("7.h")
    ]
    assert paths(daemon, FIND, patterns="f1*.c, *7.h", maxResults=0) == matching
    assert paths(daemon, FIND, type="directory", maxResults=3) == [".", "a", "a/a"]


@pytest.mark.parametrize(("case_sensitive", "context"), [(False, 0), (True, 2)])
def test_content_search_finds_the_first_match_of_every_line(daemon, tree, case_sensitive, context):
    expected = []
    for name, data in tree.items():
        lines = [line.removesuffix("\r") for line in data.decode().removesuffix("\n").split("\n")]
        for index, line in enumerate(lines):
            if column := (line if case_sensitive else line.lower()).find("needle") + 1:
                expected.append({"path": name, "line": index + 1, "column": column, "text": line})
                if context:
                    expected[-1]["context"] = "\n".join(
                        lines[max(0, index - context) : index + context + 1]
                    )
    options = {"query": "needle", "caseSensitive": case_sensitive, "contextLines": context}
    assert daemon.get(GREP, maxResults=0, **options)["matches"] == expected
    assert daemon.get(GREP, **options) == {
        "query": "needle",
        "matches": expected[:100],
        "total": 100,
    }


def test_a_match_is_found_wherever_it_lies_in_a_huge_line(daemon, work):
    offsets = [2**17 + shift for shift in range(-40, 4)] + [3000, 5000, 60 << 20]
    for offset in offsets:
        with open(work / f"{offset:09}", "wb") as file:
            file.seek(offset)
            file.write("ÉTÉ (a.b)".encode() + bytes(9000))
    before = peak_memory(daemon)
    matches = daemon.get(GREP, query="été (a.b)")["matches"]
    assert [(it["line"], it["column"]) for it in matches] == [(1, it + 1) for it in sorted(offsets)]
    assert all("ÉTÉ (a.b)" in it["text"] and len(it["text"]) <= 4096 for it in matches)
    assert peak_memory(daemon) - before < 24 << 20


def test_exclusions(daemon, work):
    sh(
        """mkdir -p node_modules/p .hidden src; ln -s src link; mkfifo src/pipe
        for f in node_modules/p/a.js .hidden/b.js src/c.js src/d.go; do echo hit >$f; done""",
        work,
    )
    assert paths(daemon, FIND) == ["link", "src/c.js", "src/d.go", "src/pipe"]
    assert paths(daemon, FIND, excludeDirs="", excludeHidden=False, patterns="*.js") == [
        ".hidden/b.js",
        "node_modules/p/a.js",
        "src/c.js",
    ]
    assert paths(daemon, FIND, patterns="*.{js,go},link") == ["link", "src/c.js", "src/d.go"]
    assert paths(daemon, FIND, excludeDirs="src") == ["link", "node_modules/p/a.js"]
    assert paths(daemon, f"{FIND}node_modules") + paths(daemon, f"{FIND}.hidden") == [
        "p/a.js",
        "b.js",
    ]
    assert paths(daemon, GREP, query="hit") == [".hidden/b.js", "src/c.js", "src/d.go"]
    assert paths(daemon, f"{GREP}link", query="hit", filePattern="*.{go,rs}", contextLines="x") == [
        "d.go"
    ]
    assert daemon.get(GREP, query="absent")["matches"] == []


def test_fuzzy_search_ranks_the_best_first(daemon, work):
    sh(
        "mkdir -p src/domain docs; touch src/main.go src/domain/long_ago.txt docs/other src/Été.md",
        work,
    )
    matches = daemon.get(FUZZY, query="MainGo")["matches"]
    assert [it["path"] for it in matches] == ["src/main.go", "src/domain/long_ago.txt"]
    assert matches[0]["score"] > matches[1]["score"]
    (best,) = daemon.get(FUZZY, query="docs", maxResults=1)["matches"]
    assert (best["path"], best["type"]) == ("docs", "directory")
    assert paths(daemon, FUZZY, query="ÉTÉ") == ["src/Été.md"]
    (work / (decomposed := "cafe\u0301.txt")).touch()
    assert paths(daemon, FUZZY, query=decomposed) == [decomposed]
    assert paths(daemon, f"{FUZZY}docs") == []


def test_bad_searches(daemon, work):
    (work / "f").touch()
    for route in (FIND, FUZZY, GREP):
        refused(daemon.http.get(f"{route}nope?query=a"), 400, "not found")
        refused(daemon.http.get(f"{route}f?query=a"), 400, "not a directory")
        refused(daemon.http.get(f"{route}?query=a&maxResults=-1"), 400, "maxResults")
    refused(daemon.http.get(f"{FIND}?type=socket"), 400, "type")
    refused(daemon.http.get(f"{FIND}?patterns=[a"), 400, "[a")
    refused(daemon.http.get(GREP), 400, "query is required")
    refused(daemon.http.get(GREP, params={"query": "a" * 5000}), 400, "longer")


def test_a_search_of_the_root_skips_proc(jail):
    with serve(**jail[1]) as daemon:
        assert paths(daemon, f"{GREP}/", query="staff:x", excludeDirs="bin") == ["etc/group"]
        assert paths(daemon, f"{FIND}/", patterns="meminfo") == []


def test_a_search_stops_when_its_client_leaves(daemon, work):
    run("truncate", "-s", "10T", work / "endless")
    with socket.create_connection(("127.0.0.1", daemon.port)) as client:
        client.sendall(f"GET {GREP}?query=x HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        eventually(lambda: open_files(daemon, work))
    eventually(lambda: not open_files(daemon, work))

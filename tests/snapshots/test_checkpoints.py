"""Increments, live checkpoints and compression."""

import json
import mmap
import os
import sqlite3
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from harness import SANDKEEP, eventually, run, sandkeep, sh
from harness.daemon import launch, ok, refused
from harness.s3 import BUCKET
from harness.trees import assert_same

WRITER = """
import itertools, sqlite3, sys
db = sqlite3.connect("/bank.db", isolation_level=None)
db.executescript(f'''pragma journal_mode={sys.argv[1]}; pragma synchronous=off; begin;
    create table ledger(id integer primary key, amount, note); create index notes on ledger(note); commit''')
for turn in itertools.count():
    db.executescript(f'''begin; insert into ledger values (null, {turn}, randomblob(900)), (null, -{turn}, randomblob(900));
        delete from ledger where abs(amount) < {turn} - 500; commit''')
"""


def checkpoint(daemon, s3, chain=(), **request):
    """Returns the result, and the chain with the new archive at its end."""
    key = s3.new_key()
    request |= {"url": s3.put_url(key), "live": True, "parent": list(chain)}
    return ok(daemon.http.post("/archive/export", json=request)), [*chain, s3.get_url(key)]


def listed(archive, **options):
    report = json.loads(sandkeep("inspect", archive, "--list", "--json", **options).stdout)
    return {it["path"]: it["type"] for it in report["entries"] if it["type"] != "directory"}


def test_an_increment_holds_only_what_differs_even_after_a_move(site):
    image = site.tree("mkdir d; echo image | tee d/edited d/removed d/later")
    first, names = site.overlay(image), [site.base / f"{number}.tar" for number in range(3)]
    first.sh("""cd d; head -c 3M /dev/urandom >large; echo aaa | tee disguised added
        cp -p edited ../backup; echo edit >edited; rm removed""")
    sandkeep("export", first.root, names[0])
    moved = site.overlay(image)
    sandkeep("restore", names[0], moved.root)
    moved.sh(f"""cd d; cp -p ../backup edited; cp -p {image}/d/removed .; rm added later
        echo bbb >disguised; touch -r {first.root}/d/disguised disguised""")
    sandkeep("export", moved.root, names[1], "--parent", names[0])
    assert listed(names[1]) == {
        "d/added": "reverted",
        "d/disguised": "file",
        "d/edited": "reverted",
        "d/later": "deleted",
        "d/removed": "reverted",
    }
    # Upstream reads nothing above version 1.
    assert (
        json.loads(run("tar", "-xOf", names[1], ".blaxel-archive/manifest.json").stdout)["version"]
        == 2
    )
    moved.sh("echo last >last")
    sandkeep("export", moved.root, names[2], "--parent", names[1])
    assert listed(names[2]) == {"last": "file"}

    target = site.overlay(image)
    for chain, cause in [
        ([2], "incomplete"),
        ([1, 2], "incomplete"),
        ([0, 2], "incomplete"),
        ([1, 0], "out of order"),
        ([0, 2, 1], "out of order"),
        ([0, 0], "out of order"),
    ]:
        failed = sandkeep("restore", *(names[n] for n in chain), target.root, check=False)
        assert cause in failed.stderr, chain
    piped = sandkeep(
        "restore", "-", target.root, input=names[1].read_bytes(), text=False, check=False
    )
    assert b"incomplete" in piped.stderr and sandkeep("diff", target.root).stdout == ""
    sandkeep("restore", *names, target.root)
    assert_same(moved.root, target.root)
    overwrite = sandkeep("export", moved.root, names[0], "--parent", names[2], check=False)
    assert "which it builds on" in overwrite.stderr


def test_a_chain_restores_over_the_sandbox_that_its_first_archive_made(site):
    image, names = site.tree("echo image >file"), [site.base / "0.tar", site.base / "1.tar"]
    source, target = site.overlay(image), site.overlay(image)
    source.sh("echo one >kept")
    sandkeep("export", source.root, names[0])
    sandkeep("restore", names[0], target.root)
    source.sh("echo two >>kept; rm file")
    sandkeep("export", source.root, names[1], "--parent", names[0])
    sandkeep("restore", *names, target.root)
    assert_same(source.root, target.root)


def test_a_long_chain_needs_few_descriptors(site, image, s3):
    with site.run(image) as sandbox:
        chain = []
        for number in range(40):
            sandbox.daemon.sh(f"echo {number} | tee /{number} >/last")
            chain += checkpoint(sandbox.daemon, s3, chain[-1:])[1][-1:]
    flags = [flag for url in chain for flag in ("--from", url)]
    for lazy in ([], ["--lazy"]):
        argv = ("run", "--image", image, *flags, *lazy, "--", "cat", "/0", "/20", "/last")
        assert run("prlimit", "--nofile=128", SANDKEEP, *argv).stdout == "0\n20\n39\n"


def test_parents_are_found_in_the_bucket(site, s3):
    source, names = site.overlay(site.tree()), [f"s3://{BUCKET}/{s3.new_key()}" for _ in range(3)]
    for number, name in enumerate(names):
        source.sh(f"touch {number}")
        parent = ("--parent", names[number - 1]) if number else ()
        sandkeep("export", source.root, name, *parent, env=s3.env)
        assert listed(name, env=s3.env) == {str(number): "file"}
    for name in names:
        key = name.rpartition("/")[2]
        s3.write(f"moved/{key}", s3.read(key))
        s3.client.delete_object(Bucket=BUCKET, Key=key)
    sandkeep("export", source.root, name, "--parent", f"s3://{BUCKET}/moved/{key}", env=s3.env)
    assert listed(name, env=s3.env) == {}


def test_the_daemon_extends_a_chain_that_it_has_restored(site, image, s3):
    with site.box(image).serve() as daemon:
        daemon.sh("seq 99999 >/data")
        _, chain = checkpoint(daemon, s3)
        daemon.sh("touch /one")
        _, chain = checkpoint(daemon, s3, chain)
    with site.box(image).serve() as daemon:
        request = {"url": s3.put_url(key := s3.new_key()), "parent": chain[-1]}
        refused(daemon.http.post("/archive/export", json=request), 400, "chain is incomplete")
        ok(daemon.http.post("/archive/import", json={"url": chain}))
        daemon.sh("touch /two")
        ok(daemon.http.post("/archive/export", json=request))
        assert listed(s3.get_url(key)) == {"two": "file"}
        # The same archive under a name that the daemon has not seen.
        s3.write(copy := s3.new_key(), s3.read(key))
        request = {"url": s3.put_url(copy), "parent": s3.get_url(copy)}
        refused(daemon.http.post("/archive/export", json=request), 400, "would replace")


@pytest.mark.parametrize("stays_mapped", [False, True])
def test_a_write_that_moves_no_timestamp_reaches_the_next_increment(site, image, s3, stays_mapped):
    box = site.box(image)
    with box.serve() as daemon:
        daemon.sh("seq 999 >/data; sleep 0.1")
        _, chain = checkpoint(daemon, s3)
        _, chain = checkpoint(daemon, s3, chain)
        assert listed(chain[-1]) == {}
        before = (box.overlay.root / "data").stat()
        with (box.overlay.root / "data").open("r+b") as file:
            view = mmap.mmap(file.fileno(), 0)
        view[0] += 1
        if not stays_mapped:
            view.close()
        assert (box.overlay.root / "data").stat().st_ctime_ns == before.st_ctime_ns
        _, chain = checkpoint(daemon, s3, chain)
        view.close()
        assert listed(chain[-1]) == {"data": "file"}


def test_a_new_xattr_on_a_file_that_was_proved_unchanged_is_saved(site, image, s3):
    with site.run(image) as sandbox:
        sandbox.daemon.sh("seq 9 >/data; sleep 0.1")
        _, chain = checkpoint(sandbox.daemon, s3, checkpoint(sandbox.daemon, s3)[1])
        os.setxattr(sandbox.root / "data", "trusted.note", b"new")
        _, chain = checkpoint(sandbox.daemon, s3, chain)
    sandkeep("restore", *chain, copy := site.directory("copy"))
    assert os.getxattr(copy / "data", "trusted.note") == b"new"


@pytest.mark.parametrize("hidden", [False, True])
def test_a_directory_that_was_proved_unchanged_shows_what_happens_in_it(site, image, s3, hidden):
    steps = [
        "echo new >a/x/new; rm b/x/file",
        "mv a swapped; mv b a; mv swapped b",
        "setfattr -n trusted.note -v new a/x; mv b/x/new b/x/renamed",
        "ln b/x/file a/x/link; rmdir b/empty; touch b/empty",
        "mv app moved",
        "rm -r moved/old; touch moved/new",
    ]
    with ExitStack() as stack:
        if hidden:
            box = site.box(image)
            daemon, root = stack.enter_context(box.serve()), box.overlay.root
        else:
            sandbox = stack.enter_context(site.run(image))
            daemon, root = sandbox.daemon, sandbox.root
        sh("mkdir -p {a,b}/{x,empty}; echo a | tee a/x/{file,shy}; echo b >b/x/file", root)
        chain = []
        for step in steps:
            time.sleep(0.05)  # A younger stamp is not trusted.
            for _ in range(2):
                _, chain = checkpoint(daemon, s3, chain, excludes=["a/x/shy"])
            sh(step, root)
            _, chain = checkpoint(daemon, s3, chain)
            sandkeep("restore", *chain, (copy := site.overlay(image)).root)
            for name in ("a", "b", "moved" if (root / "moved").exists() else "app"):
                assert_same(root / name, copy.root / name)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_every_checkpoint_of_a_busy_database_is_sound(site, s3, journal):
    argv = ("run", "--port", 0, "--no-auth", "--store", site.base / "store")
    with launch(SANDKEEP, *argv) as daemon:
        python = os.path.realpath(sys.executable)
        daemon.start(f'exec {python} -c "$CODE" {journal}', name="writer", env={"CODE": WRITER})
        eventually(lambda: daemon.run("test $(cat /bank.db* | wc -c) -gt 200000")["exitCode"] == 0)
        chain, newest = [], []
        for number in range(8):
            result, chain = checkpoint(daemon, s3, chain if number % 4 else [])
            assert result["pauseMs"] > 0 and result["stoppedProcesses"] == []
            copy = site.directory("copy")
            sandkeep("restore", *chain, copy)
            with closing(sqlite3.connect(copy / "bank.db")) as db:
                assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
                balance, turn = db.execute("select sum(amount), max(amount) from ledger").fetchone()
            assert balance == 0
            newest.append(turn)
        assert newest == sorted(newest) and newest[0] < newest[-1]
        assert daemon.get("/process/writer")["status"] == "running"
        assert daemon.get("/archive/status")["state"] == "active"


def test_a_checkpoint_is_one_instant_across_files_and_processes(site, image, s3):
    # Each turn forks, so the pause has to catch processes as they start.
    script = "i=0; while :; do i=$((i+1)); echo $i >/t; mv /t /a; cp /a /t; mv /t /z; done"
    with site.run(image, "--", "sh", "-c", script) as sandbox:
        sandbox.daemon.sh("head -c 9000000 /dev/zero >/middle; until test -e /z; do :; done")
        for _ in range(8):
            _, chain = checkpoint(sandbox.daemon, s3)
            copy = site.directory("copy")
            sandkeep("restore", *chain, copy)
            assert int((copy / "a").read_text()) - int((copy / "z").read_text()) in (0, 1)


def test_the_workload_goes_on_when_a_capture_fails_or_the_daemon_dies(site, image, s3):
    def is_ticking():
        size = (box.overlay.root / "ticks").stat().st_size
        return eventually(lambda: (box.overlay.root / "ticks").stat().st_size > size)

    box = site.box(image)
    with box.serve("--capture-dir", "/run/capture") as daemon:
        daemon.sh("touch /ticks; head -c 200000000 /dev/zero >/large")
        daemon.sh("mkdir /run/capture; mount -t tmpfs -o size=1m capture /run/capture")
        pid = daemon.start("while :; do echo >>/ticks; sleep 0.01; done", name="ticker")["pid"]
        request = {"url": s3.put_url(key := s3.new_key()), "live": True}
        refused(daemon.http.post("/archive/export", json=request), 500, "disk is full")
        assert is_ticking() and not s3.has(key)
        daemon.sh("umount /run/capture")
        daemon.http.post("/archive/export", json=request | {"async": True})
        deadline = time.monotonic() + 10
        while "tracing stop" not in Path(f"/proc/{pid}/status").read_text():
            assert time.monotonic() < deadline
        daemon.crash()
        assert is_ticking()
    with box.serve() as daemon:
        now = daemon.get("/archive/status")
        assert (now["state"], now["export"]["state"]) == ("active", "failed")
        assert daemon.get("/process/ticker")["status"] == "running"


def test_calls_wait_for_a_pause_and_are_not_refused(site, image, s3):
    with site.run(image) as sandbox:
        daemon = sandbox.daemon
        daemon.sh("head -c 100000000 /dev/zero >/large")
        request = {"url": s3.put_url(s3.new_key()), "live": True, "async": True}
        assert daemon.http.post("/archive/export", json=request).status_code == 202
        while daemon.get("/archive/status")["export"]["state"] == "running":
            daemon.sh("echo >>/large")
        assert daemon.get("/archive/status")["export"]["uploaded"]


def test_a_compressed_archive_is_the_plain_one_to_other_tools(site, s3):
    source, archive = site.overlay(site.tree()), site.base / "a.tar.zst"
    source.sh("seq 900000 >numbers")
    saved = json.loads(sandkeep("export", source.root, archive, "--json").stdout)
    assert saved["size"] == archive.stat().st_size < 2 << 20
    run("zstd", "-d", archive, "-o", site.base / "a.tar")
    assert "numbers" in run("tar", "-tf", site.base / "a.tar").stdout
    assert (
        json.loads(sandkeep("inspect", site.base / "a.tar", "--json").stdout)["id"] == saved["id"]
    )
    whole = archive.read_bytes()
    # The table of frames takes the last 73 bytes. With none of it, or without its own last nine,
    # what is left is the whole archive as zstd itself would compress it.
    table = range(len(whole) - 72, len(whole) - 15, 4)
    for place in [*range(0, len(whole) - 9999, len(whole) // 12), *table]:
        for damaged in (whole[:place], whole[:place] + b"damage" + whole[place + 6 :]):
            archive.write_bytes(damaged)
            assert sandkeep("inspect", archive, "--verify", check=False).returncode == 1
    target = site.overlay(source.lower)
    sandkeep("restore", "-", target.root, input=whole, text=False)
    assert_same(source.root, target.root)

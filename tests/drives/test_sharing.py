"""What holds between two mounts of one drive. With SeaweedFS, each is on a host of its own."""

import errno
import fcntl
import os
import sqlite3
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import background, eventually, run, sh


def on_both(roots, work):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, roots))


def test_an_open_sees_what_the_other_mount_has_closed(share):
    a, b = share.pair()
    changes = [
        "mkdir d; echo first >d/f",
        "echo same! >d/f",
        "cp -p d/f ref; echo equal >d/f; touch -r ref d/f",
        "echo and longer >>d/f",
        "echo s >d/f",
        "echo replaced >new; mv new d/f",
        "rm d/f; echo again >d/f",
        "mv d e; mkdir d; echo in a new directory >d/f",
    ]
    for change in changes:
        sh(change, a)
        with open(b / "d/f") as file:
            expected = (a / "d/f").read_text()
            assert (os.fstat(file.fileno()).st_size, file.read()) == (len(expected), expected), (
                change
            )
    sh("mv d/f d/old; echo rotated >d/f", a)
    assert sh("cat d/old d/f", b) == "in a new directory\nrotated\n"
    (a / "d/f").unlink()
    with pytest.raises(FileNotFoundError):
        (b / "d/f").read_text()
    assert os.listdir(b / "d") == ["old"]


def test_a_reader_never_trips_over_atomic_replacement(share):
    a, b = share.pair()
    (a / "f").write_text("0" * 5000)

    def replace():
        for number in range(150):
            (a / "next").write_text(str(number % 10) * 5000)
            os.rename(a / "next", a / "f")

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(replace)
        while not writer.done():
            text = (b / "f").read_text()
            assert text == text[0] * 5000
        writer.result()


def test_the_status_of_a_replaced_file_never_spends_the_retry_of_an_open(share):
    """The kernel asks for it on the way to an open, and after `ESTALE` tries only once more."""
    a, b = share.pair()
    sh("echo old >asked-twice; echo old >looked-up", a)
    held = [os.open(b / name, os.O_PATH) for name in ("asked-twice", "looked-up")]
    try:
        sh("for name in *; do echo newer >.next; mv .next $name; done", a)
        assert (b / "looked-up").read_text() == "newer\n"
        for _ in range(2):
            time.sleep(1.1)
            assert [os.fstat(it).st_size for it in held] == [4, 4]
    finally:
        for descriptor in held:
            os.close(descriptor)
    assert (b / "asked-twice").read_text() == "newer\n"


def test_alternating_appends_all_arrive_in_order(share):
    a, b = share.pair()
    sh(f"for i in $(seq 300); do echo x >>{a}/j; echo y >>{b}/j; done")
    assert (a / "j").read_text() == (b / "j").read_text() == "x\ny\n" * 300


def test_simultaneous_appends_stay_whole(share):
    roots = share.pair()

    def append(root):
        with open(root / "log", "ab", buffering=0) as file:
            for number in range(200):
                file.write(f"{root.name} {number} {'.' * 3000}\n".encode())
                if number % 10 == 0:
                    os.fsync(file.fileno())

    on_both(roots, append)
    lines = (roots[0] / "log").read_text().splitlines()
    for root in roots:
        assert [line for line in lines if line.startswith(f"{root.name} ")] == [
            f"{root.name} {number} {'.' * 3000}" for number in range(200)
        ]
    assert len(lines) == 400


@pytest.mark.parametrize(
    "make", [lambda path: open(path, "x").close(), os.mkdir], ids=["file", "directory"]
)
def test_exactly_one_exclusive_creation_wins(share, make):
    def claim(root):
        won = []
        for number in range(100):
            try:
                make(root / str(number))
                won.append(number)
            except FileExistsError:
                pass
        return won

    assert sorted(it for won in on_both(share.pair(), claim) for it in won) == list(range(100))


def test_writers_of_different_ranges_keep_each_others_bytes(share):
    a, b = share.pair()
    (a / "f").write_bytes(b"-" * 8)
    with open(a / "f", "r+b", buffering=0) as left, open(b / "f", "r+b", buffering=0) as right:
        os.pwrite(left.fileno(), b"aa", 0)
        os.pwrite(right.fileno(), b"bb", 6)
    assert (a / "f").read_bytes() == (b / "f").read_bytes() == b"aa----bb"


@pytest.mark.parametrize("rotation", ["mv d/log d/old; mkdir e; mv d/old e/log", "mv d e; mkdir d"])
def test_an_open_file_follows_a_rename_by_the_other_mount(share, rotation):
    a, b = share.pair()
    (a / "d").mkdir()
    with open(b / "d/log", "ab", buffering=0) as file:
        file.write(b"one ")
        os.fsync(file.fileno())
        sh(f"{rotation}; echo new >d/log", a)
        file.write(b"two")
    assert sh("cat d/log e/log", a) == "new\none two"


def test_a_clone_with_a_large_pack_is_sound_in_the_other_mount(share):
    a, b = share.pair()
    sh(
        """git init -q origin; cd origin; head -c 12M /dev/urandom >big; seq 40 | split -l1
        git add .; git -c user.name=t -c user.email=t@example.com commit -qm files""",
        share.scratch,
    )
    run("git", "clone", "-q", f"file://{share.scratch}/origin", a / "clone")
    assert sh("git fsck --full --strict 2>&1; git status --porcelain", b / "clone") == ""


def test_flock_excludes_the_other_mount_until_it_is_closed(share):
    a, b = share.pair()

    def is_granted(mode):
        return run("flock", "-n", mode, b / "l", "true", check=False).returncode == 0

    with open(a / "l", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert not is_granted("-x") and not is_granted("-s")
        fcntl.flock(file, fcntl.LOCK_SH)
        assert not is_granted("-x") and is_granted("-s")
    run("flock", "--timeout", "10", b / "l", "true")


def test_byte_range_locks_meet_across_mounts(share):
    a, b = share.pair()
    (a / "l").touch()
    with open(a / "l", "r+") as ours, open(b / "l", "r+") as theirs:
        fcntl.lockf(ours, fcntl.LOCK_EX, 10, 10)
        fcntl.lockf(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 20)
        with pytest.raises(OSError) as refusal:
            fcntl.lockf(theirs, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 19)
        assert refusal.value.errno == errno.EAGAIN
        found = fcntl.fcntl(theirs, fcntl.F_GETLK, struct.pack("hhqqi", fcntl.F_RDLCK, 0, 0, 0, 0))
        assert struct.unpack("hhqqi", found)[:4] == (fcntl.F_WRLCK, 0, 10, 10)
        open(a / "l").close()
        fcntl.lockf(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB, 10, 10)


def test_a_counter_under_flock_loses_no_step(share):
    roots = share.pair()
    (roots[0] / "n").write_text("0")
    on_both(
        roots,
        lambda root: sh(
            "for i in $(seq 25); do flock l sh -c 'n=$(cat n); echo $((n + 1)) >n'; done", root
        ),
    )
    assert (roots[0] / "n").read_text() == "50\n"


def test_sqlite_inserts_and_vacuum_from_both_mounts(share):
    roots = share.pair()
    writer = """if True:
        import sqlite3
        db = sqlite3.connect("db", timeout=60, isolation_level=None)
        db.execute("create table if not exists t(x)")
        for n in range(25):
            db.execute("insert into t values (randomblob(3000))")
            if n % 10 == 9:
                db.execute("vacuum")
    """
    on_both(roots, lambda root: run(sys.executable, "-c", writer, cwd=root))
    db = sqlite3.connect(share.mount() / "db")
    assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
    assert db.execute("select count(*) from t").fetchone() == (50,)
    db.close()


def test_a_mount_that_keeps_creating_files_lets_the_other_in(share):
    a, b = share.pair()
    with background(
        "sh", "-c", "mkdir d; while [ ! -e d/stop ]; do : >d/$((n += 1)); done", cwd=a
    ) as busy:
        eventually((b / "d/50").exists)
        (b / "d/stop").touch()
        assert busy.wait(10) == 0


def test_stat_catches_up_without_an_open(share):
    a, b = share.pair()
    (a / "f").touch()
    before = (b / "f").stat().st_size, b.stat().st_mtime_ns
    sh("sleep 0.02; echo more >f; touch g", a)
    eventually(lambda: (b / "f").stat().st_size > before[0] and b.stat().st_mtime_ns > before[1], 5)


def test_what_was_closed_survives_the_servers_death(share):
    doomed = share.serve()
    sh("mkdir d; echo safe >d/f", doomed.path)
    doomed.server.kill()
    assert (share.mount() / "d/f").read_text() == "safe\n"


def test_a_directory_moved_out_of_the_subpath_is_out_of_reach(share):
    whole, part = share.mount(), share.mount(below="/sub")
    sh("mkdir sub/d; echo secret >sub/d/secret", whole)
    held = os.open(part / "d", os.O_RDONLY)
    try:
        os.stat("secret", dir_fd=held)
        sh("mv sub/d outside; ln -s ../outside sub/d", whole)
        for reach in (
            lambda: os.open("secret", os.O_RDONLY, dir_fd=held),
            lambda: os.open("new", os.O_CREAT, dir_fd=held),
            lambda: os.unlink("secret", dir_fd=held),
            lambda: os.mkdir("new", dir_fd=held),
            lambda: os.listdir(held),
            lambda: (part / "d/secret").open(),
        ):
            with pytest.raises(OSError):
                reach()
    finally:
        os.close(held)
    assert os.listdir(whole / "outside") == ["secret"]


def test_changes_of_a_directory_in_quick_succession_undo_no_others(share):
    a, b = share.pair()
    for name in ("here/d", "there"):
        (a / name).mkdir(parents=True)
    for step in range(1, 21):
        os.chown(a / "here/d", step, step)
        os.rename(a / "here/d", a / "there/d")
        os.utime(a / "there/d", (step, step))
        os.rename(a / "there/d", a / "here/d")
        os.chmod(a / "here/d", 0o700 + step)
        os.setxattr(b / "here/d", "trusted.step", b"%d" % step)
        os.chown(a / "here/d", -1, step + 1)
        os.setxattr(a / "here/d", f"trusted.{step}", b"")
    fresh = share.mount() / "here/d"
    found = fresh.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (20, 21, 0o724)
    assert (found.st_mtime, os.getxattr(fresh, "trusted.step")) == (20, b"20")
    assert len(os.listxattr(fresh)) == 21

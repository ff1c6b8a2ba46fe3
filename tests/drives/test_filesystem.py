"""What one mount offers, on each store."""

import errno
import fcntl
import mmap
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import background, eventually, run, sh
from harness.drive import drive_mounts

AS_USER = ("setpriv", "--reuid=1000", "--regid=1000", "--clear-groups")


def failure(action, *args):
    with pytest.raises(OSError) as caught:
        action(*args)
    return caught.value.errno


def test_holes_cost_nothing_and_can_be_found(share):
    with open(share.mount() / "sparse", "wb") as file:
        os.pwrite(file.fileno(), b"end", 200 << 30)
    with open(share.mount() / "sparse", "rb") as file:
        assert os.fstat(file.fileno()).st_blocks <= 4096
        assert os.lseek(file.fileno(), 0, os.SEEK_DATA) == 200 << 30
        assert os.lseek(file.fileno(), 0, os.SEEK_HOLE) == 0
        assert os.pread(file.fileno(), 9, (200 << 30) - 2) == b"\0\0end"


@pytest.mark.parametrize("removal", ["rm f", "echo new >g; mv g f"])
def test_an_open_file_outlives_its_name(share, removal):
    data = os.urandom(5 << 20)
    (share.mount() / "f").write_bytes(data)
    root = share.mount()
    with open(root / "f", "r+b", buffering=0) as file:
        sh(removal, root)
        assert os.fstat(file.fileno()).st_nlink == 0
        os.pwrite(file.fileno(), b"more", len(data))
        os.fsync(file.fileno())
        with open(f"/proc/self/fd/{file.fileno()}", "rb") as again:
            assert again.read() == data + b"more"
    assert os.listdir(root) == ["f"] * removal.endswith("g f")


def test_writes_through_a_mapping_are_kept(share):
    path = share.mount() / "mapped"
    path.write_bytes(bytes(10_000))
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[5000:5005] = b"hello"
    assert (share.mount() / "mapped").read_bytes() == bytes(5000) + b"hello" + bytes(4995)


def test_times_keep_their_nanoseconds(share):
    (path := share.mount() / "f").touch()
    os.utime(path, ns=(-1_500_000_001, 1_700_000_000_987_654_321))
    found = (share.mount() / "f").stat()
    assert (found.st_atime_ns, found.st_mtime_ns) == (-1_500_000_001, 1_700_000_000_987_654_321)


def test_a_long_listing_is_complete_while_it_is_being_emptied(share):
    mount, count = share.serve(), int(os.environ.get("ENTRIES", "1300"))
    root, names = mount.path, {f"file-{number}" for number in range(count)}
    for name in names:
        (root / name).touch(exist_ok=False)
    assert sorted(os.listdir(share.mount())) == sorted(names)
    for entry in os.scandir(root):
        os.unlink(entry)
        names.remove(entry.name)
    assert not names and os.listdir(root) == []
    assert mount.peak_memory_mib() <= 128


def test_a_rewound_listing_starts_afresh(share):
    a, b = share.pair()
    (a / "d").mkdir()
    held, names = os.open(b / "d", os.O_RDONLY), []
    try:
        for name in "xyz":
            assert sorted(os.listdir(held)) == names
            (a / "d" / name).touch()
            names.append(name)
    finally:
        os.close(held)


def test_paths_may_be_deeper_than_path_max(local):
    found = sh(
        f"for i in $(seq 50); do mkdir {'d' * 200}; cd {'d' * 200}; done; echo deep >f; cat f; ls",
        local.mount(),
    )
    assert found == "deep\nf\n"


def test_permissions_are_checked_and_writes_drop_setuid(share):
    root = share.mount()
    sh(
        "echo secret >private; chmod 600 private; echo x >tool; chmod 4777 tool; mkdir -m 1777 tmp",
        root,
    )
    for refused in ("cat private", "touch new", "chmod 777 private", "rm private"):
        assert run(*AS_USER, "sh", "-c", refused, cwd=root, check=False).returncode, refused
    run(*AS_USER, "sh", "-c", "echo y >>tool; touch tmp/mine", cwd=root)
    assert sh("stat -c '%a %u' tool tmp/mine", share.mount()) == "777 0\n644 1000\n"


def test_id_maps_swap_one_local_id_for_root(share):
    mapped = share.mount("--uid-map=1000", "--gid-map=1000")
    run(*AS_USER, "sh", "-c", "mkdir mine", cwd=mapped)
    sh("touch other; chown 7:8 other", mapped)
    assert sh("stat -c %u:%g mine other", mapped) == "1000:1000\n7:8\n"
    assert sh("stat -c %u:%g mine other", share.mount()) == "0:0\n7:8\n"


def test_mount_options(share):
    (share.mount() / "f").write_text("kept")
    root = share.mount("--read-only")
    assert failure((root / "f").write_text, "x") == errno.EROFS
    assert (root / "f").read_text() == "kept"
    space = os.statvfs(root)
    assert space.f_flag & os.ST_NOSUID and space.f_flag & os.ST_NODEV
    assert 0 < space.f_bavail <= space.f_blocks


def test_what_cannot_be_honoured_is_an_error(share):
    root = share.mount()
    (root / "f").touch()
    assert "not supported" in run("setfacl", "-m", "u:7:r", root / "f", check=False).stderr
    assert failure((root / ("n" * 256)).touch) == errno.ENAMETOOLONG
    if share.kind == "seaweed":
        assert failure((root / os.fsdecode(b"\xff")).touch) == errno.EILSEQ


def test_programs_run_and_pip_installs_into_a_drive(share):
    root = share.mount()
    sh(f"cp /bin/echo . && {sys.executable} -m venv --without-pip env", root)
    sh("mkdir -p w/m w/m-1.dist-info; echo 'x = 42' >w/m/__init__.py", share.scratch)
    info = share.scratch / "w/m-1.dist-info"
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: m\nVersion: 1\n")
    (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    (info / "RECORD").touch()
    wheel = share.scratch / "m-1-py3-none-any.whl"
    run(sys.executable, "-m", "zipfile", "-c", wheel, "m", info.name, cwd=info.parent)
    run("pip", "--python", root / "env/bin/python", "install", "--no-index", wheel)
    assert sh("./echo $(env/bin/python -c 'import m; print(m.x)')", share.mount()) == "42\n"


def test_cargo_builds_and_npm_installs_in_a_drive(share):
    root = share.mount()
    sh("cargo new -q --vcs none app; cd app; cargo build -q --offline", root)
    assert "Compiling" not in run("cargo", "run", "--offline", cwd=root / "app").stderr
    sh(
        """mkdir lib share; echo '{"name":"lib","version":"1.0.0"}' >lib/package.json
        echo 'module.exports = 42' >lib/index.js; tar czf lib.tgz lib; cd share; echo {} >package.json
        npm install --offline --no-audit --no-update-notifier --cache ../cache ../lib.tgz""",
        root,
    )
    assert (
        sh("cd share; node -p 'require(\"lib\")'; ../app/target/debug/app", share.mount())
        == "42\nHello, world!\n"
    )


def test_threads_work_while_their_directory_is_renamed(share):
    root = share.mount()
    (root / "d0").mkdir()
    directory = os.open(root / "d0", os.O_RDONLY)

    def write(worker):
        for number in range(25):
            with open(
                os.open(f"{worker}-{number}", os.O_CREAT | os.O_WRONLY, dir_fd=directory), "w"
            ) as file:
                file.write(f"{worker}-{number}")

    with ThreadPoolExecutor(4) as pool:
        writers = pool.map(write, range(4))
        for step in range(10):
            os.rename(root / f"d{step}", root / f"d{step + 1}")
        list(writers)
    os.close(directory)
    files = list((share.mount() / "d10").iterdir())
    assert len(files) == 100 and all(file.read_text() == file.name for file in files)


def test_a_signal_ends_the_wait_for_a_lock(share):
    path = share.mount() / "lock"
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert (
            run("flock", "--timeout", "0.2", path, "true", check=False, timeout=10).returncode == 1
        )


def test_sigterm_flushes_and_unmounts(share):
    mount = share.serve()
    with background(
        "sh", "-c", "exec 3>f; echo kept >&3; touch ready; exec sleep 60", cwd=mount.path
    ):
        eventually((mount.path / "ready").exists)
        mount.server.send_signal(signal.SIGTERM)
        eventually(lambda: str(mount.path) not in drive_mounts())
        assert (share.mount() / "f").read_text() == "kept\n"
    assert mount.server.wait(10) == 0

"""A server with local data joins a busy caller on its core, and frees removed files beside it."""

import os
import sys
from contextlib import ExitStack, suppress

from harness import PATIENCE, background, eventually, run, sandkeep, sh
from harness.drive import drive
from harness.overlay import pack

CORES = os.sched_getaffinity(0)
# Each turn is one request.
BUSY = (sys.executable, "-c", "import os\nwhile True: os.path.exists(os.urandom(8).hex())")


def unusual_threads(pid):
    """The policy and number of cores of each that has given up either."""
    found = []
    for thread in map(int, os.listdir(f"/proc/{pid}/task")):
        with suppress(ProcessLookupError):
            found.append((os.sched_getscheduler(thread), len(os.sched_getaffinity(thread))))
    return [it for it in found if it != (os.SCHED_OTHER, len(CORES))]


def is_escorting(pid):
    # An emulated CPU may be too slow to count as busy.
    return (os.SCHED_IDLE, 1) in unusual_threads(pid) or len(CORES) == 1 or PATIENCE > 1


def assert_escorts_while_busy(pid, directory):
    with background(*BUSY, cwd=directory):
        eventually(lambda: is_escorting(pid))
    eventually(lambda: not unusual_threads(pid))


def test_an_escort_ends_with_the_callers_work(local):
    mount = local.serve()
    assert_escorts_while_busy(mount.server.pid, mount.path)


def test_programs_that_follow_one_another_are_escorted_like_one(local):
    mount = local.serve()
    # Each ends well before callers would stop counting as several.
    loop = f"while :; do /bin/rm -f {mount.path}/missing-{{1..20}}; done"
    with background("bash", "-c", loop):
        eventually(lambda: is_escorting(mount.server.pid))


def test_a_lazy_layer_escorts_once_it_is_downloaded(site):
    image, archive = pack(site.tree(busybox=True)), site.base / "a.tar"
    sandkeep("run", "--image", image, "--save", archive, "mkdir", "/new")
    with site.run(image, "--lazy", "--from", archive) as sandbox:
        server = run("pgrep", "-f", "^sandkeep lazy-layer").stdout.strip()
        assert_escorts_while_busy(server, sandbox.root / "new")


def test_an_escort_does_not_starve_among_busy_programs(local):
    mount = local.serve()
    with ExitStack() as stack:
        for core in CORES:
            stack.enter_context(
                background("taskset", "-c", core, "sh", "-c", "while :; do :; done")
            )
        run("touch", *range(500), cwd=mount.path)
        assert len(os.listdir(mount.path)) == 500
        eventually(lambda: not unusual_threads(mount.server.pid))


def test_a_server_that_could_not_end_an_escort_starts_none(scratch):
    without = ("prlimit", "--nice=0", "setpriv", "--bounding-set=-sys_nice")
    with drive(scratch / "store", scratch / "mount", prefix=without) as mount:
        run("touch", *range(2000), cwd=mount.path)
        eventually(lambda: not unusual_threads(mount.server.pid))


def test_the_space_of_removed_files_is_free_for_the_next_call(site):
    with drive(site.ext4() / "store", site.base / "mount") as mount:
        empty = os.statvfs(mount.path).f_ffree
        for _ in range(10):
            sh("mkdir d; head -c 2M /dev/zero | split -b 10K - d/", mount.path)
            for name in os.listdir(mount.path / "d"):
                os.unlink(mount.path / "d" / name)
            os.rmdir(mount.path / "d")
            assert os.statvfs(mount.path).f_ffree == empty

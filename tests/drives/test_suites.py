"""The outside suites: pjdfstest for POSIX metadata, fsx for data."""

import re

import pytest

from harness import PATIENCE, run

PJDFSTEST = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.012
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"""

FSX = """
flen = 6000000
[opsize]
max = 300000
[weights]
close_open = 2
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""

# docs/drive-semantics.md gives the reason for each.
SEAWEED_DIFFERENCES = {
    "rename::updates_link_parent",
    *(
        f"rename::changed_ctime_success::{kind}"
        for kind in "block char dir fifo regular socket symlink".split()
    ),
}


def pjdfstest(directory, scratch):
    """The names of the tests that pass."""
    (scratch / "pjdfstest.toml").write_text(PJDFSTEST)
    flags = ("-c", scratch / "pjdfstest.toml", "-p", directory, "-s", "/run")
    # On SeaweedFS it takes seven times as long if other programs keep the cores busy.
    done = run("pjdfstest", *flags, check=False, timeout=300 * PATIENCE)
    print("\n".join(line for line in done.stdout.splitlines() if not line.endswith(" ok")))
    return set(re.findall(r"^(\S+)\s+ok$", done.stdout, re.MULTILINE))


@pytest.mark.timeout(360 * PATIENCE)
def test_pjdfstest_passes_what_the_backing_filesystem_passes(share, scratch):
    (scratch / "plain").mkdir()
    expected = pjdfstest(scratch / "plain", scratch)
    assert len(expected) > 300
    failed = expected - pjdfstest(share.mount(), scratch)
    assert failed == (SEAWEED_DIFFERENCES if share.kind == "seaweed" else set())


def test_fsx(share, scratch):
    (scratch / "fsx.toml").write_text(FSX)
    done = run(
        "fsx",
        "-f",
        scratch / "fsx.toml",
        "-N",
        1500,
        "-S",
        7,
        "-P",
        scratch,
        share.mount() / "file",
    )
    assert "All operations completed A-OK" in done.stdout

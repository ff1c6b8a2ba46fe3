"""Archives that claim, or unpack to, far more metadata than they hold."""

import gzip
import struct
import tarfile

import pytest

from harness import SANDKEEP, run, sandkeep, sh
from harness.trees import assert_same

MANIFEST = ".blaxel-archive/manifest.json"
MIB = 1 << 20


def header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def member(name, content):
    return header(name, len(content)) + content + bytes(-len(content) % 512)


def frame(byte, size):
    """A zstd frame of one byte, repeated."""
    blocks = size // (128 << 10)
    repeats = [struct.pack("<I", 128 << 13 | 2 | last)[:3] + byte for last in (0, 1)]
    return b"\x28\xb5\x2f\xfd\x00\x38" + repeats[0] * (blocks - 1) + repeats[1]


def seek_table(frames, count=None):
    sizes = b"".join(struct.pack("<II", *sizes) for sizes in frames)
    ending = struct.pack("<IBI", count or len(frames), 0, 0x8F92EAB1)
    return struct.pack("<II", 0x184D2A5E, len(sizes) + 9) + sizes + ending


def footer(body, table):
    return bytes(1024) + b"sandkeep.idx" + struct.pack("<IQQ", 1, body, table) + bytes(32 + 1024)


def sparse_index():
    """Its header ends where a block does, and its map of holes lies in the next."""
    index = tarfile.TarInfo(".blaxel-archive/index")
    index.size = 2
    index.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.realsize": "0"}
    headers = index.tobuf(tarfile.PAX_FORMAT)
    filler = member("filler", bytes(MIB - len(SOUND) - 512 - len(headers)))
    return SOUND + filler + headers + b"0\n" + bytes(2046)


def zstd(content):
    return run("zstd", "-c", input=content, text=False).stdout


SOUND, BOMB = member(MANIFEST, b'{"version":1}'), frame(b"\0", 1000 * MIB)
ARCHIVES = {
    "a manifest of 8 TiB": lambda: header(MANIFEST, 8 << 40),
    "a manifest of 200 MiB in zstd": lambda: (
        zstd(header(MANIFEST, 200 * MIB)) + frame(b" ", 200 * MIB)
    ),
    "a manifest of 200 MiB in gzip": lambda: (
        gzip.compress(header(MANIFEST, 200 * MIB)) + gzip.compress(b" " * MIB) * 200
    ),
    "a PAX header of 200 MiB": lambda: zstd(SOUND + header("x", 200 * MIB, tarfile.XHDTYPE)) + BOMB,
    "an index member of 8 TiB": lambda: SOUND + header(".blaxel-archive/index", 8 << 40),
    "an index member of 1000 MiB": lambda: (
        zstd(SOUND + header(".blaxel-archive/index", 1000 * MIB)) + BOMB
    ),
    "an index with holes": sparse_index,
    "a body of 2^63": lambda: footer(1 << 63, 0),
    "a body of 2^64": lambda: footer((1 << 64) - 1, 0),
    "a table of 900 MiB": lambda: footer(512, 900 * MIB),
    "a last frame of 1000 MiB": lambda: BOMB + seek_table([(len(BOMB), 1000 * MIB)]),
    "a last frame of 4 GiB": lambda: BOMB + seek_table([(len(BOMB), (1 << 32) - 1)]),
    "a frame larger than it says": lambda: BOMB + seek_table([(len(BOMB), MIB)]),
    "four billion frames": lambda: BOMB + seek_table([], count=(1 << 32) - 1),
    "a window of 2 TiB": lambda: BOMB[:5] + b"\xf8" + BOMB[6:],
}


@pytest.mark.parametrize("what", ARCHIVES)
def test_it_is_refused_in_little_memory(scratch, what):
    (scratch / "given").write_bytes(ARCHIVES[what]())
    for argv in ("inspect given --verify", "inspect - --verify < <(cat given)"):
        script = f"command time -qf %M {SANDKEEP} {argv}"
        done = run("bash", "-c", script, cwd=scratch, check=False)
        *message, peak_kib = done.stderr.splitlines()
        assert done.returncode == 1 and message[0].startswith("sandkeep: "), done.stderr
        assert int(peak_kib) < 100 << 10, message


def test_our_own_metadata_may_be_as_repetitive_as_it_likes(site):
    """A manifest and an index of over 4 MiB each, which zstd shrinks a thousandfold."""
    deep = "/".join(["d" * 250] * 15)
    image = site.tree(f"mkdir -p {deep}; cd {deep}; touch $(seq 1500)")
    source, archive = site.overlay(image), site.base / "a.tar.zst"
    source.sh(f"(cd {deep}; rm *); touch $(seq 90); setfattr -n trusted.a -v {'a' * 60000} *")
    sandkeep("export", source.root, archive)
    for how in (f"{archive}", f"- < <(cat {archive})"):
        target = site.overlay(image)
        sh(f"{SANDKEEP} restore {how} {target.root}")
        assert_same(source.root, target.root)
    assert "90" in sh(f"zstd -dc {archive} | tar -t").split()

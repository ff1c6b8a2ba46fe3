"""Seeded random operations, made in a mount and in a plain directory, must agree."""

import errno
import os
import random
import stat

import pytest

from harness.kernel import XATTRS

# `ab` and `abc` provoke the filer's faulty check for a move into itself.
NAMES = ["ab", "abc", "c", "é d"]
SIZES = [0, 1, 100, 4096, 5000, 70_000, 300_000]


def snapshot(root):
    found, groups = {}, {}
    for directory, directories, files in os.walk(root):
        for name in directories + files:
            path = os.path.join(directory, name)
            info = os.lstat(path)
            facts = [info.st_mode, info.st_uid, info.st_gid]
            if stat.S_ISREG(info.st_mode):
                with open(path, "rb") as file:
                    facts += [info.st_size, info.st_nlink, hash(file.read())]
                groups.setdefault(info.st_ino, []).append(os.path.relpath(path, root))
            if stat.S_ISLNK(info.st_mode):
                facts.append(os.readlink(path))
            else:
                facts.append({key: os.getxattr(path, key) for key in os.listxattr(path)})
            found[os.path.relpath(path, root)] = facts
    return found, sorted(map(sorted, groups.values()))


class Side:
    """A tree and the descriptors that are open in it."""

    def __init__(self, root):
        self.root, self.open = root, []

    def close_all(self):
        while self.open:
            os.close(self.open.pop())

    def attempt(self, operation):
        try:
            return operation(self)
        except OSError as error:
            return errno.errorcode[error.errno]


def choose(rng, model):
    """Returns a name and an operation, aimed mostly at what exists."""
    existing = sorted(path.relative_to(model.root) for path in model.root.rglob("*"))
    directories = [""] + [path for path in existing if (model.root / path).is_dir()]
    fresh = os.path.join(rng.choice(directories), rng.choice(NAMES))
    old = rng.choice(existing) if existing else fresh
    either = rng.choice([old, fresh])
    size = rng.choice(SIZES) if rng.random() < 0.985 else 9 << 20
    data, offset = rng.randbytes(size), rng.choice(SIZES) + rng.randrange(3)
    flags = (
        os.O_RDWR
        | os.O_CREAT
        | os.O_NOFOLLOW
        | rng.choice([0, 0, os.O_APPEND, os.O_TRUNC, os.O_EXCL])
    )
    mode, owner, key = (
        rng.choice([0o600, 0o755, 0o2775]),
        rng.randrange(3),
        f"{XATTRS}.{rng.randrange(2)}",
    )

    def rewrite(side):
        with open(os.open(side.root / either, flags, 0o644), "wb", buffering=0) as file:
            return os.pwrite(file.fileno(), data, offset)

    def read(side):
        return hash((side.root / old).read_bytes())

    operations = {
        "open": lambda s: s.open.append(os.open(s.root / either, flags, 0o644)),
        "rewrite": rewrite,
        "read": read,
        "mkdir": lambda s: os.mkdir(s.root / fresh),
        "rmdir": lambda s: os.rmdir(s.root / old),
        "unlink": lambda s: os.unlink(s.root / old),
        "rename": lambda s: os.rename(s.root / old, s.root / fresh),
        "link": lambda s: os.link(s.root / old, s.root / fresh, follow_symlinks=False),
        "symlink": lambda s: os.symlink("nowhere/at/all", s.root / fresh),
        "truncate": lambda s: os.truncate(s.root / old, offset),
        "chmod": lambda s: os.chmod(s.root / old, mode),
        "chown": lambda s: os.lchown(s.root / old, owner, owner),
        "setxattr": lambda s: os.setxattr(s.root / old, key, data[:50]),
        "removexattr": lambda s: os.removexattr(s.root / old, key),
        "list": lambda s: sorted(os.listdir(s.root / os.path.dirname(fresh))),
    }
    if model.open:
        slot = rng.randrange(len(model.open))
        operations |= {
            "pwrite": lambda s: os.pwrite(s.open[slot], data, offset),
            "write": lambda s: os.pwrite(s.open[slot], data[:999], offset // 2),
            "pread": lambda s: hash(os.pread(s.open[slot], 1 << 20, offset // 3)),
            "ftruncate": lambda s: os.ftruncate(s.open[slot], offset),
            "fallocate": lambda s: os.posix_fallocate(s.open[slot], offset, 5000),
            "fstat": lambda s: os.fstat(s.open[slot])[3:7],
            "fsync": lambda s: os.fsync(s.open[slot]),
            "close": lambda s: os.close(s.open.pop(slot)),
        }
    name = rng.choice(sorted(operations))
    return (
        f"{name} old={old} fresh={fresh} either={either} {flags=:o} {size=} {offset=}",
        operations[name],
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
def test_random_operations_match_a_plain_directory(share, scratch, seed):
    rng = random.Random(seed)
    (scratch / "model").mkdir()
    model, history = Side(scratch / "model"), []
    # Each round has a fresh mount, which must also find what the one before it left.
    for _ in range(3):
        mounted = Side(share.mount())
        assert snapshot(mounted.root) == snapshot(model.root), "\n".join(history[-30:])
        try:
            for _ in range(250):
                description, operation = choose(rng, model)
                history.append(description)
                assert mounted.attempt(operation) == model.attempt(operation), "\n".join(
                    history[-30:]
                )
            assert snapshot(mounted.root) == snapshot(model.root), "\n".join(history[-30:])
        finally:
            mounted.close_all()
            model.close_all()
    assert snapshot(share.mount("--read-only")) == snapshot(model.root)

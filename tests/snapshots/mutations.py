"""Random changes to a tree, of every kind that a restore must bring back."""

import errno
import os
import random
import shutil
import stat
import struct
from contextlib import suppress
from pathlib import Path

from harness.kernel import XATTRS

NAMES = ["a", "b", "c", "d", "é x", "new\nline", "-", "k=v%", "\udcff\udcfe", "n" * 120]
# Refusals that depend on the overlay's options, or on what the random path happens to be.
EXPECTED = {
    *(errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.EINVAL),
    *(errno.EXDEV, errno.EPERM, errno.ENOENT, errno.ENAMETOOLONG),
}


def acl(user):
    entries = [(1, 7, -1), (2, 5, user), (4, 5, -1), (0x10, 5, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


class Mutator:
    def __init__(self, root: Path, seed, longest_name=255):
        self.root, self.random = root, random.Random(seed)
        self.names = [*NAMES, "w" * longest_name]

    def pick(self, *kinds):
        found = [self.root] if stat.S_IFDIR in kinds else []
        for directory, subdirectories, files in os.walk(self.root):
            for path in (Path(directory, name) for name in subdirectories + files):
                if not kinds or stat.S_IFMT(path.lstat().st_mode) in kinds:
                    found.append(path)
        if not found:
            raise FileNotFoundError(errno.ENOENT, "nothing to pick")
        return self.random.choice(sorted(found))

    def file(self):
        return self.pick(stat.S_IFREG)

    def inode(self):
        return self.pick(stat.S_IFREG, stat.S_IFDIR)

    def fresh(self):
        """A free name, which the image may have had."""
        path = self.pick(stat.S_IFDIR) / self.random.choice(self.names)
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, "taken")
        return path

    def data(self):
        return self.random.randbytes(self.random.choice([0, 1, 511, 512, 5000, 5000, 70_000]))

    def erase(self, path):
        shutil.rmtree(path) if not path.is_symlink() and path.is_dir() else path.unlink()

    def create(self):
        self.fresh().write_bytes(self.data())

    def create_large(self):
        self.fresh().write_bytes(self.random.randbytes(self.random.randrange(1_500_000)))

    def create_sparse(self):
        with self.fresh().open("wb") as file:
            for _ in range(self.random.randrange(4)):
                file.seek(self.random.randrange(1 << 22))
                file.write(self.data())
            file.truncate(self.random.randrange(1 << 22))

    def make_directory(self):
        self.fresh().mkdir()

    def symlink(self):
        self.fresh().symlink_to(self.random.choice(["/nowhere", "missing/" * 40, "x\udcff"]))

    def hard_link(self):
        source = self.pick(stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO)
        os.link(source, self.fresh(), follow_symlinks=False)

    def node(self):
        kind = self.random.choice([stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK])
        os.mknod(self.fresh(), kind | 0o640, os.makedev(4000, self.random.randrange(1, 70_000)))

    def append(self):
        with self.file().open("ab") as file:
            file.write(self.data())

    def disguise(self):
        """Other bytes, with the same size and time."""
        path = self.file()
        before = path.stat()
        with path.open("r+b") as file:
            file.write(self.random.randbytes(min(before.st_size, 3)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def copy_up(self):
        self.file().open("r+b").close()

    def truncate(self):
        os.truncate(self.file(), self.random.randrange(9000))

    def chmod(self):
        self.inode().chmod(self.random.randrange(0o10000))

    def chown(self):
        owner, group = self.random.choices([0, 7, 1000, 3_000_000], k=2)
        os.lchown(self.pick(), owner, group)

    def touch(self):
        time = self.random.choice([0, -1_500_000_001, 1_700_000_000_987_654_321, 9 * 10**18])
        os.utime(self.pick(), ns=(0, time), follow_symlinks=False)

    def set_xattr(self):
        name = self.random.choice(["trusted.a", f"{XATTRS}.b", f"{XATTRS}.c=d%3D"])
        os.setxattr(self.inode(), name, self.random.choice([b"", b"\n\0=\xff", b"v" * 700]))

    def remove_xattr(self):
        path = self.inode()
        for name in os.listxattr(path)[:1]:
            os.removexattr(path, name)

    def set_acl(self):
        path = self.inode()
        # Linux sets no ACL on a file that is still in an EROFS image.
        os.chown(path, -1, -1)
        kind = self.random.choice(["access", "default"]) if path.is_dir() else "access"
        os.setxattr(path, f"system.posix_acl_{kind}", acl(self.random.randrange(1, 9)))

    def remove(self):
        self.erase(self.pick())

    def replace(self):
        path = self.pick()
        self.erase(path)
        self.random.choice([path.mkdir, path.touch, lambda: path.symlink_to("elsewhere")])()

    def rename(self):
        self.pick().rename(self.fresh())

    def rename_over(self):
        source, target = self.pick(), self.pick()
        if not source.is_relative_to(target):
            self.erase(target)
            source.rename(target)

    def apply(self, operations, count):
        for _ in range(count):
            try:
                self.random.choice(operations)()
            except OSError as error:
                if error.errno not in EXPECTED:
                    raise

    def populate(self, count=70):
        """Fills an image."""
        with suppress(FileExistsError):
            self.root.mkdir()
        makers = [self.create, self.create, self.make_directory, self.make_directory]
        self.apply([*makers, self.symlink, self.hard_link, self.set_xattr], count)

    def mutate(self, count=50):
        self.apply(
            [
                *(self.create, self.create_large, self.create_sparse, self.make_directory),
                *(self.symlink, self.hard_link, self.node, self.append, self.disguise),
                *(self.copy_up, self.truncate, self.chmod, self.chown, self.touch, self.set_xattr),
                *(self.remove_xattr, self.set_acl, self.remove, self.replace),
                *(self.rename, self.rename, self.rename_over),
            ],
            count,
        )

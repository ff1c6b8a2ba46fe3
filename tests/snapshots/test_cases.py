"""Faults that other snapshot tools have shipped, each as a small input."""

import itertools
import json
import os
import socket
import sys

import pytest

from harness import background, eventually, mounted, run, sandkeep, sh
from harness.kernel import OVERLAYS_NEST, XATTRS
from harness.overlay import pack
from harness.trees import assert_same, read_tree


@pytest.fixture(params=["upper", "hidden"])
def start(request, site):
    """Makes a sandbox on an image, whose `cycle` moves it to a fresh copy of that image."""

    class Sandbox:
        def __init__(self, script="", options=""):
            self.image, self.archive = pack(site.tree(script)), site.base / "cycle.tar"
            self.fresh(options)

        def fresh(self, options):
            self.overlay = site.overlay(
                self.image, options=options, hidden=request.param == "hidden"
            )
            self.root, self.sh, self.options = self.overlay.root, self.overlay.sh, options

        def diff(self):
            return self.overlay.sandkeep("diff", self.root).stdout.splitlines()

        def cycle(self, options=None):
            before = read_tree(self.root)
            done = self.overlay.sandkeep("export", self.root, self.archive, "--json")
            self.fresh(self.options if options is None else options)
            self.overlay.sandkeep("restore", self.archive, self.root)
            assert_same(before, self.root)
            return json.loads(done.stdout)

    return Sandbox


@pytest.mark.parametrize("options", ["", "userxattr"])
def test_a_recreated_directory_hides_the_images_files(start, options):
    box = start("mkdir cfg; touch cfg/a", options)
    box.sh("rm -r cfg; mkdir cfg; touch cfg/b")
    assert box.cycle()["manifest"]["deleted"] == ["cfg/a"]
    assert box.sh("ls cfg") == "b\n"
    assert b"overlay." not in box.archive.read_bytes()


@pytest.mark.parametrize("target", ["", "redirect_dir=on", "userxattr"])
def test_renamed_directories_keep_their_contents(start, target):
    box = start("mkdir -p p/q; echo 1 >p/q/f", "redirect_dir=on")
    box.sh("mv p r; mv r/q s")
    box.cycle(target)
    assert box.sh("cat s/f; ls -A r; test ! -e p") == "1\n"


def test_a_directory_renamed_over_its_twin_is_told_from_it(start):
    box = start("mkdir -p a/d b/d; echo 1 >a/d/f; echo 2 >b/d/f", "redirect_dir=on")
    box.sh("rm -r b; mv a b")
    box.cycle()
    assert box.sh("cat b/d/f") == "1\n"


def test_a_metadata_only_copy_keeps_its_bytes(start):
    box = start("seq 9999 >m", "metacopy=on")
    box.sh("chmod 600 m; mv m o")
    box.cycle("")
    assert box.sh("cat o") == sh("seq 9999")


def test_generations_add_up(start):
    box = start("touch old")
    box.sh("rm old")
    for generation in (1, 2, 3):
        box.sh(f"echo {generation} >g{generation}")
        box.cycle()
    assert box.sh("cat g1 g2 g3; test ! -e old") == "1\n2\n3\n"


def test_every_change_of_type(start):
    kinds = {"file": "echo x >", "link": "ln -s w ", "fifo": "mkfifo ", "dir": "cp -r w "}
    pairs = list(itertools.permutations(kinds, 2))
    box = start("mkdir w; touch w/k;" + "".join(f"{kinds[a]}{a}-{b};" for a, b in pairs))
    box.sh("".join(f"rm -r {a}-{b}; {kinds[b]}{a}-{b};" for a, b in pairs))
    assert box.cycle()["manifest"]["deleted"] == []
    assert (box.root / "dir-link").is_symlink() and (box.root / "w/k").exists()


def test_a_huge_hole_costs_nothing(start):
    box = start()
    box.sh("truncate -s 200G h; echo end >>h")
    assert box.cycle()["size"] < 20_000
    assert (box.root / "h").stat().st_blocks <= 8
    assert box.sh("tail -c 4 h") == "end\n"


@pytest.mark.parametrize("hidden", [False, True])
def test_a_hole_is_found_behind_a_block_of_xattrs(site, hidden):
    # The image's xattr fills the inode, so the overlay's own goes to a block, and stays there.
    image = pack(site.tree(f"echo data >old; setfattr -n trusted.a -v {'x' * 60} old"))
    archive, target = site.base / "a.tar", site.overlay(image, storage=site.ext4())
    source = site.overlay(image, storage=site.ext4(), hidden=hidden)
    source.sh(f"truncate -s 4011 hole; setfattr -n trusted.large -v {'x' * 900} hole")
    source.sh("truncate -s 1 old; : >old; truncate -s 4011 old; setfattr -x trusted.a old")
    assert (source.root / "old").stat().st_blocks == 8
    source.sandkeep("export", source.root, archive)
    sandkeep("restore", archive, target.root)
    assert_same(source.root, target.root)


def test_owner_setuid_and_capabilities_are_kept(start):
    box = start()
    box.sh("cp /bin/true t; chown 1234 t; chmod 4755 t; setcap cap_net_raw+p t")
    box.cycle()
    assert box.sh("stat -c '%u %a' t; getcap t") == "1234 4755\nt cap_net_raw=p\n"


@pytest.mark.parametrize("index,linked", [("off", ["a", "c"]), ("on", ["a", "b", "c"])])
def test_hard_links_are_those_of_the_live_view(start, index, linked):
    box = start("echo x >a; ln a b", f"index={index}")
    box.sh("ln a c; echo y >n; ln n m")
    assert box.cycle()["manifest"]["payloadBytes"] == 4
    tree = read_tree(box.root)
    assert (tree["a"]["links"], tree["m"]["links"]) == (linked, ["m", "n"])


def test_a_write_shows_under_an_indexed_link_that_was_never_touched(start):
    box = start("mkdir d e; echo x >d/a; ln d/a e/b", "index=on")
    box.sh("echo y >>d/a; rm -r d")
    box.cycle()
    assert box.sh("cat e/b") == "x\ny\n"


def test_a_socket_is_counted_and_hides_the_images_file(start):
    box = start("touch s")
    box.sh("rm s; mkfifo q")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(box.root / "s"))
        assert box.cycle()["manifest"]["sandkeep"]["skippedSockets"] == 1
    box.sh("test ! -e s; test -p q")


def test_nanoseconds_are_kept(start):
    box = start()
    box.sh("touch -d @1700000000.987654321 o")
    box.cycle()
    assert (box.root / "o").stat().st_mtime_ns == 1700000000_987654321


def test_the_times_of_nested_directories_survive_their_copy_up(start):
    box = start("mkdir -p {1..9}/{1..9}/{1..9}")
    box.sh("find . -type d -exec touch -d @1700000000.5 {} +")
    for _ in range(3):
        box.cycle()


def test_a_copy_up_is_a_change_only_if_it_differs(start):
    box = start("mkdir d; echo aaa >d/same; echo aaa >d/disguised")
    box.sh(": >>d/same; echo bbb >d/disguised; touch -r d/same d/disguised")
    assert box.diff() == ["M d/disguised"]


def test_paths_of_any_depth_and_any_bytes(start):
    box = start("touch $'gone\\xff'")
    box.sh("rm gone*")
    directory = os.open(box.root, os.O_DIRECTORY)
    for _ in range(60):
        os.mkdir("d" * 200, dir_fd=directory)
        directory, parent = os.open("d" * 200, os.O_DIRECTORY, dir_fd=directory), directory
        os.close(parent)
    sh("echo deep >$'\\xfe\\n'; ln $'\\xfe\\n' link", f"/proc/{os.getpid()}/fd/{directory}")
    os.close(directory)
    assert "D gone\\xff" in box.diff()
    box.cycle()
    box.overlay.sandkeep("restore", "-", box.root, input=box.archive.read_bytes(), text=False)
    assert not list(box.root.glob("gone*"))


def test_other_mounts_are_never_entered_and_what_they_cover_is_saved(start):
    box = start("mkdir -p etc proc tmp")
    box.sh("mkdir data; echo under >data/file; touch proc/x etc/hosts tmp/work")
    with mounted(box.root / "data", "-t", "tmpfs", "volume"):
        box.sh("echo over >data/other")
        assert [line for line in box.diff() if line[0] == "A"] == [
            "A data",
            "A data/file",
            "A tmp/work",
        ]


def test_restore_over_a_running_binary_and_bind_mounts(site):
    image = site.tree("mkdir etc; cp /bin/sleep tool; touch etc/hosts etc/app")
    source, target = site.overlay(image), site.overlay(image)
    source.sh("cp /bin/true tool; echo saved | tee etc/hosts etc/app")
    sandkeep("export", source.root, site.base / "a.tar")
    target.sh("touch tool; echo host >../bound; mount --bind ../bound etc/hosts")
    target.sh("mount --bind ../bound etc/app")
    with background(target.root / "tool", 60) as running:
        sandkeep("restore", site.base / "a.tar", target.root)
        assert running.poll() is None
    assert target.sh("./tool; cat etc/hosts etc/app; umount etc/app; cat etc/app") == (
        "host\nhost\nsaved\n"
    )


@pytest.mark.parametrize("write", ["os.pwrite(file, stamp, place)", "view[place:place+8] = stamp"])
def test_a_file_that_changes_while_it_is_read_fails_the_export(site, write):
    sandbox, archive = site.overlay(site.tree()), site.base / "a.tar"
    archive.write_text("the archive before")
    sandbox.sh("head -c 48M /dev/zero >busy")
    writer = f"""if True:
        import itertools, mmap, os
        file = os.open("busy", os.O_RDWR)
        view = mmap.mmap(file, 0) if "view" in {write!r} else None
        for count in itertools.count(1):
            stamp = count.to_bytes(8, "little")
            for place in (0, 40 << 20):
                {write}
    """
    with background(sys.executable, "-c", writer, cwd=sandbox.root):
        eventually(lambda: sandbox.sh("head -c 8 busy").strip("\0"))
        failed = sandkeep("export", sandbox.root, archive, check=False)
    assert failed.returncode == 1 and "busy changed while" in failed.stderr
    assert archive.read_text() == "the archive before"
    assert not list(site.base.glob(".sandkeep-*"))


def test_a_nested_overlays_marks_are_the_users_data(site):
    image = site.tree(busybox=True)
    sandbox = site.overlay(image)
    # An older overlay cannot be given one, so there the archive comes from a plain tree.
    root, given = (sandbox.root, ()) if OVERLAYS_NEST else (site.tree(), ("--image", site.tree()))
    sh("mkdir layer; setfattr -n trusted.overlay.opaque -v y layer", root)
    sandkeep("export", root, site.base / "a.tar", *given)
    for flags in (["--from", site.base / "a.tar"], ["--from", site.base / "a.tar", "--lazy"]):
        if OVERLAYS_NEST:
            with site.run(image, *flags) as restored:
                assert os.getxattr(restored.root / "layer", "trusted.overlay.opaque") == b"y"
        else:
            assert "Linux 6.7" in sandkeep("run", "--image", image, *flags, check=False).stderr


def test_xattrs_that_the_target_cannot_hold_are_refused_before_any_write(site):
    """A ramfs has none, as a tmpfs has no user xattrs before Linux 6.6."""
    image, archive = site.tree(busybox=True), site.base / "a.tar"
    sandbox = site.overlay(image, storage=site.ext4())
    sandbox.sh("echo 1 >first; echo 2 >tagged; setfattr -n user.origin -v web tagged")
    sandkeep("export", sandbox.root, archive)
    start = ("run", "--image", image, "--from", archive)
    with mounted(site.directory("ramfs"), "-t", "ramfs", "ramfs") as target:
        attempts = [("restore", archive, target)]
        attempts += [start, (*start, "--lazy")] if XATTRS != "user" else []
        for attempt in attempts:
            error = sandkeep(*attempt, check=False).stderr
            assert "tagged: this filesystem cannot hold the xattr user.origin" in error
        assert not os.listdir(target)
        sandkeep("restore", archive, target, "--exclude", "tagged")
        assert os.listdir(target) == ["first"]
        piped = sandkeep(
            "restore", "-", target, input=archive.read_bytes(), text=False, check=False
        )
        assert piped.returncode == 1 and b"cannot hold the xattr user.origin" in piped.stderr
    state = site.ext4() / "state"
    sandkeep(*start, "--state", state, "--", "true")
    assert os.getxattr(state / "upper/tagged", "user.origin") == b"web"


def test_whiteouts_of_both_forms_in_a_lower_layer(site):
    bottom = site.tree("mkdir d; touch d/device d/xattr d/kept")
    top = site.tree("""mkdir d; mknod d/device c 0 0; touch d/xattr
        setfattr -n trusted.overlay.whiteout d/xattr; setfattr -n trusted.overlay.opaque -v x d""")
    if not OVERLAYS_NEST:  # The second form came with nesting.
        sh("rm d/xattr; mknod d/xattr c 0 0", top)
    sandbox = site.overlay(top, bottom)
    assert sandbox.sh("ls d; rm d/kept; touch d/device d/xattr") == "kept\n"
    assert sandkeep("diff", sandbox.root).stdout.splitlines()[1:] == [
        "A d/device",
        "D d/kept",
        "A d/xattr",
    ]


def test_relative_and_stale_paths_in_the_mount_table(site):
    image, storage = site.tree("touch old"), site.tmpfs()
    options = f"lowerdir=../{image.name},upperdir=u p,workdir=work"
    sh(f"mkdir 'u p' work root; mount -t overlay -o '{options}' overlay root", storage)
    sh("rm root/old; touch root/new", storage)
    expected = ["M .", "A new", "D old"]
    assert sandkeep("diff", storage / "root").stdout.splitlines() == expected
    # Another directory takes the upper layer's name.
    sh("mv 'u p' moved; mkdir 'u p'; touch 'u p/decoy'", storage)
    assert sandkeep("diff", storage / "root").stdout.splitlines() == expected
    run("umount", storage / "root")

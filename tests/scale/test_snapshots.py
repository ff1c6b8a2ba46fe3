"""Snapshots of very many entries, a very large file and a very deep tree."""

import os
import resource

import pytest

from harness import SANDKEEP, run, sandkeep, sh
from harness.overlay import pack
from harness.s3 import BUCKET, minio
from harness.trees import assert_same, read_tree

MIB = 1 << 20
# Every name with its metadata, and every byte. GNU tar is far quicker at this than harness.trees.
FINGERPRINT = "tar -c --sort=name --format=pax --pax-option=delete=atime,delete=ctime {} | cksum"


def peak_memory(*argv, **options):
    done = run("time", "-f", "%M", SANDKEEP, *argv, timeout=1500, **options)
    return int(done.stderr.split()[-1]) << 10


def ran(image, *flags, script):
    return sandkeep("run", "--image", image, *flags, "--", "sh", "-ec", script, timeout=900).stdout


@pytest.mark.scale
@pytest.mark.timeout(1800)
def test_700000_changed_entries(site):
    """A tenth each are edits and deletions of the image's files, and 200,000 share a directory."""
    fill = "seq {1} | split -l1 -a6 -d - {0}/".format
    image = site.tree(f"mkdir edited deleted; {fill('edited', 70000)}; {fill('deleted', 70000)}")
    source, archive = site.overlay(image, options="xino=on"), site.base / "a.tar"
    changes = f"""find deleted -type f -delete; seq 2 70001 | split -l1 -a6 -d - edited/; mkdir flat
        {fill("flat", 200000)}; for n in $(seq 360); do mkdir -p new/$n; {fill("new/$n", 1000)}; done"""
    sh(changes, source.root, timeout=900)
    limit = 64 * MIB + 700_000 * 300
    assert peak_memory("export", source.root, archive) < limit
    assert sandkeep("diff", source.root, timeout=600).stdout.count("\n") > 700_000
    target = site.overlay(image, options="xino=on")
    assert peak_memory("restore", archive, target.root) < limit
    prints = {sh(FINGERPRINT.format("."), it.root, timeout=900) for it in (source, target)}
    assert len(prints) == 1

    target.sh("echo edit >flat/000007")
    sandkeep("export", target.root, small := site.base / "b.tar", "--parent", archive, timeout=600)
    assert small.stat().st_size < 16 << 10


@pytest.mark.scale
@pytest.mark.timeout(1800)
def test_a_million_names_in_one_directory(site):
    source = site.overlay(site.tree())
    sh("mkdir flat; seq 1000000 | split -l1 -a7 -d - flat/", source.root, timeout=900)
    assert peak_memory("export", source.root, "/dev/null") < 64 * MIB + 1_000_000 * 300


@pytest.mark.scale
@pytest.mark.timeout(1800)
def test_a_file_of_9_gib(site, tmp_path):
    """Past both tar's size field and one PUT. The files and the store are on a disk of its own."""
    run("mkfs.ext4", "-qF", disk := tmp_path / "disk", "32G")
    site.stack.callback(disk.unlink)
    run("mount", "-o", "loop", disk, home := site.directory("ext4"))
    site.stack.callback(run, "umount", "--lazy", home)
    for name in ("source", "store"):
        (home / name).mkdir()
    image = pack(site.tree(busybox=True))
    source, name = site.overlay(image, storage=home / "source"), f"s3://{BUCKET}/huge.tar"
    noise = "openssl enc -aes-128-ctr -K 00 -iv 00 -in /dev/zero 2>/dev/null"
    sh(f"head -c 9G < <({noise}) >huge; echo after >later", source.root, timeout=900)
    expected = sh("cat huge later | cksum", source.root, timeout=900)
    with minio(home / "store") as s3:
        assert "5 GiB" in sandkeep("export", source.root, s3.put_url("a"), check=False).stderr
        assert peak_memory("export", source.root, name, env=s3.env) < 64 * MIB
        url = s3.get_url("huge.tar")
        assert sh(f"curl -sf '{url}' | tar -xO huge later | cksum", timeout=900) == expected
        flags = ("--image", image, "--state", home / "restored", "--from", url)
        assert peak_memory("run", *flags, "--", "true") < 64 * MIB
        assert sh("cat huge later | cksum", home / "restored/upper", timeout=900) == expected
        ending = source.sh("tail -c 99 huge | md5sum")
        assert ran(image, "--lazy", "--from", url, script="tail -c 99 /huge | md5sum") == ending


@pytest.mark.parametrize("suffix", [".tar", ".tar.zst"])
def test_transfers_on_every_connection_stay_within_the_memory_limit(site, suffix):
    image, name = site.tree(), f"s3://{BUCKET}/noise{suffix}"
    source, target = (site.overlay(image, storage=site.tmpfs()) for _ in range(2))
    source.sh("head -c 400M /dev/urandom >noise")
    with minio(site.tmpfs()) as s3:
        assert peak_memory("export", source.root, name, env=s3.env) < 64 * MIB
        assert peak_memory("restore", name, target.root, env=s3.env) < 64 * MIB
    run("cmp", source.root / "noise", target.root / "noise")


def descend(root, depth, make=False):
    """A descriptor of the deepest directory."""
    directory = os.open(root, os.O_DIRECTORY)
    for level in range(depth):
        if make:
            os.mkdir("nest", dir_fd=directory)
            os.symlink(str(level), "level", dir_fd=directory)
        directory, parent = os.open("nest", os.O_DIRECTORY, dir_fd=directory), directory
        os.close(parent)
    return directory


def in_deepest(root, script, make=False):
    directory = descend(root, 2000, make)
    try:
        return sh(script, f"/proc/{os.getpid()}/fd/{directory}")
    finally:
        os.close(directory)


@pytest.mark.parametrize("hidden", [False, True])
def test_2000_nested_directories(site, hidden):
    """They are made, edited at the bottom, and removed, with far fewer descriptors than levels."""
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    image = pack(site.tree(busybox=True))
    source, chain = site.overlay(image, hidden=hidden), [site.base / f"{n}.tar" for n in range(3)]
    in_deepest(source.root, "echo bottom >file; ln file link", make=True)
    source.sandkeep("export", source.root, chain[0], **few)
    target = site.overlay(image)
    sandkeep("restore", "-", target.root, input=chain[0].read_bytes(), text=False, **few)
    assert_same(source.root, target.root)

    in_deepest(source.root, "echo more >>file")
    source.sandkeep("export", source.root, chain[1], "--parent", chain[0], **few)
    expected = read_tree(source.root)
    sandkeep("restore", *chain[:2], target.root, **few)
    assert_same(expected, target.root)
    with site.run(image, "--lazy", "--from", chain[0], "--from", chain[1]) as lazy:
        assert in_deepest(lazy.root, "cat link") == "bottom\nmore\n"

    source.sh("rm -r nest; echo file >nest")
    source.sandkeep("export", source.root, chain[2], "--parent", chain[1], **few)
    sandkeep("restore", *chain, target.root, **few)
    assert_same(source.root, target.root)

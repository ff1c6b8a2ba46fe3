"""Random changes survive any number of moves. SANDKEEP_SEEDS=N tries more of them."""

import json
import os
import random
import re
import tarfile

import pytest

from harness import run, sandkeep
from harness.daemon import ok
from harness.overlay import pack
from harness.trees import assert_same, changes, read_tree
from snapshots.mutations import Mutator

SEEDS = range(int(os.environ.get("SANDKEEP_SEEDS", "3")))
OPTIONS = ["", "redirect_dir=on", "metacopy=on", "index=on", "userxattr", "xino=on"]
OPTIONS += ["index=on,metacopy=on,xino=on"]


def random_image(site, seed, busybox=False):
    tree = site.tree(busybox=busybox)
    # mkfs.erofs 1.5 cuts off the last byte of the longest name.
    Mutator(tree / "work", f"image {seed}", longest_name=254).populate()
    return tree


def read_image(root):
    """With a file's number of links, some of which a layer may hide."""
    tree = read_tree(root)
    for path in (path for path in tree if "links" in tree[path]):
        tree[path]["links"] = [path] * (root / path).lstat().st_nlink
    return tree


def assert_lists_the_changes(diff, image, live):
    def lossy(path):
        return os.fsencode(path).decode(errors="replace")

    found = {change["path"]: change["kind"] for change in json.loads(diff.stdout)["changes"]}
    expected = {lossy(path): kind for path, kind in changes(image, live).items()}
    # Which name of a broken hard link counts as the changed one is a free choice.
    for path in image.keys() & live.keys():
        is_linked = any(len(tree[path].get("links", [])) > 1 for tree in (image, live))
        if is_linked and lossy(path) not in expected:
            found.pop(lossy(path), None)
    assert not found.items() ^ expected.items(), found.items() ^ expected.items()


def assert_gnu_tar_reads(archive, site, live):
    """All that GNU tar extracts is as it is in the sandbox."""
    out = site.directory("extracted")
    flags = ("--xattrs", "--xattrs-include=*", "--numeric-owner", "--warning=no-timestamp")
    run("tar", "-xpf", archive, "-C", out, *flags, "--exclude=.blaxel-archive")
    extracted = read_tree(out)
    with tarfile.open(archive) as members:
        names = {name for name in members.getnames() if not name.startswith(".blaxel-archive")}
    assert extracted.keys() - {"."} == names
    for path in names:
        for fact in ("mode", "owner", "mtime", "device", "target", "size", "bytes", "links"):
            assert extracted[path].get(fact) == live[path].get(fact), (path, fact)
        # It lets files inherit the default ACLs that it has just restored.
        assert extracted[path]["xattrs"].items() >= live[path]["xattrs"].items(), path


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", ["directory", "erofs", "hidden", "layers"])
@pytest.mark.parametrize("options", OPTIONS)
def test_two_generations(site, options, layout, seed):
    seed = f"{options} {layout} {seed}"
    layers = [random_image(site, seed)]
    if layout == "layers":
        # An upper layer with an index is tied to its overlay.
        below = site.overlay(*layers, options=options.replace("index=on", "index=off"))
        Mutator(below.root / "work", f"layer {seed}").mutate(25)
        run("umount", below.root)
        layers.insert(0, below.upper)
    elif layout != "directory":
        layers = [pack(layers[0])]

    def fresh():
        return site.overlay(*layers, options=options, hidden=layout == "hidden")

    sandbox = fresh()
    image = read_image(sandbox.root)
    for generation in range(2):
        Mutator(sandbox.root / "work", f"{seed} {generation}").mutate()
        live = read_tree(sandbox.root)
        assert_lists_the_changes(sandbox.sandkeep("diff", sandbox.root, "--json"), image, live)
        archive = site.base / f"{generation}.tar"
        sandbox.sandkeep("export", sandbox.root, archive)
        assert_gnu_tar_reads(archive, site, live)
        sandbox = fresh()
        if generation == 0:
            sandbox.sandkeep("restore", archive, sandbox.root)
        else:
            sandbox.sandkeep("restore", "-", sandbox.root, input=archive.read_bytes(), text=False)
        # A copy-up fills some holes, and that alone is no change.
        for path in live.keys() - changes(image, live).keys():
            live[path].pop("extents", None)
        assert_same(live, sandbox.root)


@pytest.mark.parametrize("seed", SEEDS)
def test_plain_trees_are_compared_in_full(site, seed):
    image = random_image(site, seed)
    tree, restored = site.base / "tree", site.base / "restored"
    run("cp", "-a", image, tree)
    run("cp", "-a", image, restored)
    Mutator(tree / "work", seed).mutate()
    diff = sandkeep("diff", tree, "--image", image, "--json")
    assert_lists_the_changes(diff, read_tree(image), read_tree(tree))
    sandkeep("export", tree, site.base / "a.tar", "--image", image)
    sandkeep("restore", site.base / "a.tar", restored)
    assert_same(tree, restored)


@pytest.mark.parametrize("seed", range(3 * len(SEEDS)))
def test_any_mix_of_lazy_incremental_live_and_compressed(site, s3, seed):
    choose = random.Random(seed)
    image = pack(random_image(site, seed, busybox=True))
    chain, expected = [], None
    for generation in range(4):
        flags = [flag for url in chain for flag in ("--from", url)]
        flags += ["--lazy"] if chain and choose.random() < 0.6 else []
        with site.run(image, *flags) as sandbox:
            if expected:
                assert_same(expected, sandbox.root)
            for step in range(choose.randrange(1, 4)):
                Mutator(sandbox.root / "work", f"{seed} {generation} {step}").mutate(20)
                expected = read_tree(sandbox.root)
                key, live = s3.new_key(), choose.random() < 0.6
                chain = chain if choose.random() < 0.7 else []
                request = {"url": s3.put_url(key), "live": live, "parent": chain}
                request["compression"] = choose.choice(["none", "zstd"])
                ok(sandbox.daemon.http.post("/archive/export", json=request))
                ok(sandbox.daemon.http.post("/archive/resume"))
                chain = [*chain, s3.get_url(key)]
                decompress = ["--zstd"] if request["compression"] == "zstd" else []
                listing = run("tar", *decompress, "-t", input=s3.read(key), text=False).stdout
                assert re.match(rb"\.blaxel-archive/manifest\.json\n", listing)
    target = site.overlay(image)
    target.sandkeep("restore", *chain, target.root)
    assert_same(expected, target.root)

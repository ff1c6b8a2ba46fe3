"""What a restore accepts and what it refuses."""

import gzip
import io
import json
import tarfile

import pytest

from harness import REPO, mounted, run, sandkeep, sh
from harness.overlay import pack
from harness.trees import assert_same, read_tree


def handmade(*members, **manifest):
    """An archive as upstream writes it. A member is a name and its bytes, or its header's fields."""
    manifest = {"version": 1, "createdAt": "2026-08-01T00:00:00Z", "root": "/"} | manifest
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, body in [
            (".blaxel-archive/manifest.json", json.dumps(manifest).encode()),
            *members,
        ]:
            header = tarfile.TarInfo(name)
            fields = {"size": len(body)} if isinstance(body, bytes) else body
            for field, value in fields.items():
                setattr(header, field, value)
            archive.addfile(header, io.BytesIO(body) if isinstance(body, bytes) else None)
    return buffer.getvalue()


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": str(target)}


@pytest.fixture
def restore(site):
    """Restores bytes, from a file or through a pipe. Returns what it printed if it failed."""

    def restore(content, root, piped=False):
        (site.base / "given").write_bytes(content)
        source = "-" if piped else site.base / "given"
        done = sandkeep("restore", source, root, input=content, text=False, check=False)
        assert done.returncode in (0, 1), done.stderr
        return done.stderr.decode() if done.returncode else ""

    return restore


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("piped", [False, True])
def test_upstreams_archives_are_restored(site, restore, compress, piped):
    target = site.overlay(site.tree("mkdir -p old/deep v; touch old/deep/f v/k"))
    archive = handmade(
        (".blaxel-archive/unknown", b"later"),
        ("app/", {"type": tarfile.DIRTYPE, "mode": 0o750, "uid": 7, "mtime": 1000}),
        ("app/" + "long" * 40, b"text"),
        ("no/parent/listed", b"found"),
        ("v", link("app")),
        ("etc/resolv.conf", b"another host's"),
        deleted=["old", "v/k", "never/there"],
    )
    for _ in range(2):
        assert restore(compress(archive), target.root, piped) == ""
    assert target.sh("cat app/long* no/parent/listed; stat -c ' %a %u %Y' app; ls") == (
        "textfound 750 7 1000\napp\nno\nuntouched\nv\n"
    )


def test_an_archive_made_with_gnu_tar_is_restored(site, restore):
    made = site.tree("""mkdir .blaxel-archive; echo '{"version":1}' >.blaxel-archive/manifest.json
        truncate -s 1M sparse; echo x >>sparse; ln sparse $(printf 'l%.0s' {1..150})""")
    for flags in (["--format=pax", "--sparse"], ["--format=gnu"]):
        archive = run("tar", "-czC", made, "--sort=name", *flags, ".", text=False).stdout
        target = site.directory("target")
        assert restore(archive, target) == ""
        assert sh("cmp sparse ../image0/sparse; stat -c %h sparse", target) == "2\n"


def test_our_archives_are_laid_out_as_upstream_expects(site):
    sandbox = site.overlay(site.tree("mkdir -p a/b; touch a/b/gone"))
    sandbox.sh("chmod 700 .; echo new >a/b/new; rm a/b/gone")
    sandkeep("export", sandbox.root, site.base / "a.tar")
    assert (site.base / "a.tar").stat().st_mode & 0o777 == 0o600
    with tarfile.open(site.base / "a.tar") as archive:
        own = [f".blaxel-archive/{name}" for name in ("manifest.json", "root", "index")]
        assert archive.getnames() == [*own[:2], "a", "a/b", "a/b/new", own[2]]
        manifest = json.load(archive.extractfile(own[0]))
    expected = {"version": 1, "root": "/", "added": 1, "deleted": ["a/b/gone"], "payloadBytes": 4}
    assert manifest.items() >= expected.items()


def test_padding_holds_nothing_of_other_files(site):
    """Blocks are made in buffers that have held other blocks."""
    sandbox, path = site.overlay(site.tree("touch old")), site.base / "a.tar"
    for number in range(200):
        (sandbox.root / str(number)).write_bytes(b"\xff" * (number * 2039))
    sandkeep("export", sandbox.root, path)
    with tarfile.open(path) as archive:
        ends = [it.offset_data + it.size for it in archive]
    content = path.read_bytes()
    assert not any(any(content[end : end + -end % 512]) for end in ends)


def test_new_directories_inherit_nothing_from_the_images(site):
    image = site.tree("mkdir up; chgrp 7 up; chmod g+s up; mkdir acl; setfacl -dm u:7:rwx acl")
    source, target, archive = site.overlay(image), site.overlay(image), site.base / "a.tar"
    source.sh("mkdir -p new/a/b; echo x >new/a/b/file; cp -a new up; cp -a new acl")
    source.sh("chmod -R g-s up/new; setfacl -Rb acl/new")
    sandkeep("export", source.root, archive)
    sandkeep("restore", archive, target.root)
    assert_same(source.root, target.root)


def test_nothing_is_written_outside_the_root(site, restore):
    outside = site.tree("echo safe >victim")
    image = site.tree(f"ln -s {outside} door; mkdir etc; echo ours >etc/hosts")
    before = read_tree(outside)
    attacks = {
        "outside the root": [
            handmade((f"../{outside.name}/victim", b"owned")),
            handmade(("a/../../victim", b"owned")),
            handmade(("stolen", link(f"../{outside.name}/victim", tarfile.LNKTYPE))),
            handmade(deleted=[f"../{outside.name}/victim"]),
            handmade(deleted=["/"]),
        ],
        "through a symlink": [
            handmade(("door/victim", b"owned")),
            handmade(("door/new/file", b"owned")),
            handmade(("new", link(outside)), ("new/victim", b"owned")),
            handmade(("inner", link("etc")), ("inner/hosts", b"owned")),
            handmade(("stolen", link("door/victim", tarfile.LNKTYPE))),
            handmade(deleted=["door/victim"]),
        ],
        "excluded path": [
            handmade(("etc", link(outside))),
            handmade(("stolen", link("etc/hosts", tarfile.LNKTYPE))),
        ],
        "replace the root": [handmade((".", link(outside)))],
    }
    for cause, archives in attacks.items():
        for number, archive in enumerate(archives):
            target = site.overlay(image)
            assert cause in restore(archive, target.root), (cause, number)
            assert target.sh("cat etc/hosts") == "ours\n"
            assert_same(before, outside)

    # These are confined instead: to the root, to the link's own name, and to what is not excluded.
    target = site.overlay(image)
    members = [("/absolute", b"a"), ("s", link(outside / "victim")), ("s", b"b")]
    assert restore(handmade(*members, deleted=["etc"]), target.root) == ""
    assert target.sh("cat absolute s etc/hosts") == "abours\n"
    assert_same(before, outside)


def test_nothing_is_written_into_another_mount(site, restore):
    target = site.overlay(site.tree("mkdir volume"))
    with mounted(target.root / "volume", "-t", "tmpfs", "volume"):
        target.sh("touch volume/theirs")
        assert restore(handmade(("volume/ours", b""), deleted=["volume/theirs"]), target.root) == ""
        assert target.sh("ls volume") == "theirs\n"


@pytest.fixture
def exported(site):
    sandbox = site.overlay(site.tree("touch old"))
    sandbox.sh("rm old; mkdir d; seq 300 >d/a; seq 9 >d/b")
    return sandbox, sandkeep("export", sandbox.root, "-", text=False).stdout


@pytest.mark.parametrize("piped", [False, True])
def test_every_cut_fails(site, restore, exported, piped):
    upstream = handmade(("a", b"a" * 700), ("b", b"b"))[: 512 * 9]
    compressed = run("zstd", input=exported[1], text=False).stdout
    target = site.directory("target")
    for whole in (exported[1], upstream, gzip.compress(upstream), compressed):
        assert restore(whole, target, piped) == ""
        for length in [*range(0, len(whole), 256), len(whole) - 1]:
            assert "cut short or damaged" in restore(whole[:length], target, piped), length


@pytest.mark.parametrize("piped", [False, True])
def test_every_damaged_byte_fails_and_the_restore_can_be_run_again(site, restore, exported, piped):
    sandbox, whole = exported
    target = site.overlay(sandbox.lower)
    for place in range(3, len(whole), 131):
        damaged = whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]
        assert restore(damaged, target.root, piped), place
    assert restore(whole, target.root, piped) == ""
    assert_same(sandbox.root, target.root)


def test_newer_and_foreign_archives_are_refused_before_any_write(site, restore):
    target = site.directory("target")
    for manifest in ({"version": 2}, {"version": 3}, {"sandkeep": {"format": 2}, "added": []}):
        assert "upgrade sandkeep" in restore(handmade(("a", b""), **manifest), target)
    plain_tar = run("tar", "-cC", site.tree(), "untouched", text=False).stdout
    assert "not a sandbox archive" in restore(plain_tar, target)
    assert "is it a sandbox archive?" in restore(b"<html>" * 500, target)
    assert not list(target.iterdir())


@pytest.mark.parametrize("kind", ["erofs", "squashfs"])
def test_another_image_is_refused_unless_the_user_insists(site, kind):
    ours, other = (pack(site.tree(script), kind) for script in ("touch a", "touch bb"))
    source, archive = site.overlay(ours, hidden=True), site.base / "a.tar"
    source.sh("touch new")
    source.sandkeep("export", source.root, archive)
    for hidden in (False, True):
        target = site.overlay(other, hidden=hidden)
        refused = target.sandkeep("restore", archive, target.root, check=False).stderr
        assert "wrong image" in refused and "--ignore-image" in refused
        assert not (target.root / "new").exists()
        target.sandkeep("restore", archive, target.root, "--ignore-image")
        assert (target.root / "new").exists()
    refused = sandkeep("run", "--image", other, "--from", archive, "--", "true", check=False)
    assert "wrong image" in refused.stderr


@pytest.mark.parametrize("names", [["v1.tar"], ["v1.tar", "v1-increment.tar.zst"]])
def test_the_frozen_archives_still_open(site, names):
    def built(*scripts):
        tree = site.directory("tree")
        for script in scripts:
            run("bash", "-e", REPO / "testdata/recipe.sh", script, cwd=tree)
        return tree

    target = site.overlay(built("image"))
    sandkeep("restore", *(REPO / "testdata" / name for name in names), target.root)
    assert_same(built(*["image", "change", "increment"][: len(names) + 1]), target.root)

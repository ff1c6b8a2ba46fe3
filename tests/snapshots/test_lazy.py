"""`browse` and `run --lazy`: an archive that is read as it is needed."""

import errno
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from harness import SANDKEEP, background, eventually, run, sandkeep
from harness.daemon import ok
from harness.kernel import XATTRS
from harness.s3 import BUCKET
from harness.trees import assert_same, read_tree

CHANGES = f"""
    rm -r app/old; mkdir -p new/deep; head -c 24M /dev/urandom >new/large; echo small >new/deep/small
    echo shared >new/first; ln new/first app/second; cp bin/busybox new/echo
    truncate -s 3M new/sparse; echo end >>new/sparse; setfattr -n {XATTRS}.note -v kept new/sparse
    echo secret >new/private; chmod 600 new/private; setfacl -m u:1000:r new/private; seq 9 >zz
"""


@pytest.fixture
def source(site, image):
    sandbox = site.overlay(image)
    sandbox.sh(CHANGES)
    return sandbox


@pytest.fixture(params=[".tar", ".tar.zst"])
def key(request, s3, source):
    key = s3.new_key(request.param)
    sandkeep("export", source.root, s3.put_url(key))
    return key


def is_download(exchange):
    """A request of the background download, and not for a block that is being read."""
    first, last = exchange.headers["range"].removeprefix("bytes=").split("-")
    return bool(first) and int(last) - int(first) > 3 << 20


def restore_status(sandbox):
    return sandbox.daemon.get("/archive/status")["restore"]


def test_browse_reads_only_what_it_needs(site, s3, faulty, source, key):
    view, env = site.base / "view", s3.through(faulty.port).env
    with background(SANDKEEP, "browse", f"s3://{BUCKET}/{key}", view, env=env) as browse:
        eventually(view.is_mount)
        assert (view / "new/deep/small").read_text() == "small\n"
        assert sum(exchange.sent for exchange in faulty.seen) < 3 << 20
        shown, live = read_tree(view), read_tree(source.root)
        assert "app/old" not in shown
        assert_same({path: live[path] for path in shown}, shown)
        with pytest.raises(OSError, match="Read-only"):
            (view / "zz").unlink()
        run("umount", view)
        assert browse.wait(10) == 0


def test_browse_fetches_a_large_file_once_and_in_runs(site, s3, faulty, source, key):
    view, env = site.base / "view", s3.through(faulty.port).env
    with background(SANDKEEP, "browse", f"s3://{BUCKET}/{key}", view, env=env) as browse:
        eventually(view.is_mount)
        faulty.seen.clear()
        run("cmp", view / "new/large", source.root / "new/large")
        assert len(faulty.seen) <= 16 and sum(it.sent for it in faulty.seen) < 30 << 20
        browse.terminate()
        browse.wait(10)


def test_browse_gives_an_error_for_damage_and_ends_on_a_signal(site, source):
    archive, view = site.base / "a.tar", site.base / "view"
    sandkeep("export", source.root, archive)
    with archive.open("r+b") as file:
        file.seek(10 << 20)
        file.write(b"damage")
    with background(SANDKEEP, "browse", archive, view) as browse:
        eventually(view.is_mount)
        with pytest.raises(OSError, match="Input/output"):
            (view / "new/large").read_bytes()
        assert (view / "zz").read_text() == (source.root / "zz").read_text()
        browse.terminate()
        assert browse.wait(10) == 0 and not view.is_mount()


def test_the_workload_starts_ahead_of_the_download_and_outlives_the_store(
    site, image, s3, faulty, source, key
):
    release = threading.Event()
    faulty.rule = lambda exchange: is_download(exchange) and release.wait(60)
    with site.run(image, "--lazy", "--from", s3.through(faulty.port).get_url(key)) as sandbox:
        assert sandbox.daemon.sh("/new/echo hello; tail -1 /zz") == "hello\n9\n"
        during = restore_status(sandbox)
        assert during["state"] == "downloading" and during["downloaded"] < during["size"] / 2
        release.set()
        eventually(lambda: restore_status(sandbox)["state"] == "succeeded", 30)
        assert restore_status(sandbox)["downloaded"] == len(s3.read(key))
        s3.client.delete_object(Bucket=BUCKET, Key=key)
        assert_same(source.root, sandbox.root)


def test_reads_that_wait_for_the_store_hold_up_no_other_request(site, image, s3, faulty, key):
    release = threading.Event()
    faulty.rule = lambda exchange: is_download(exchange) and release.wait(60)
    url = s3.through(faulty.port).get_url(key)
    with site.run(image, "--lazy", "--from", url) as sandbox, ThreadPoolExecutor(8) as pool:
        http, large = sandbox.daemon.http, "/filesystem//new/large?download=true"
        assert http.get(large, headers={"Range": "bytes=0-0"}).status_code == 206
        faulty.rule = lambda _: release.wait(60)
        try:
            readers = [pool.submit(http.get, large) for _ in range(8)]
            assert not wait(readers, 1).done
            assert http.get("/health", timeout=10).is_success
        finally:
            release.set()
        assert all(reader.result(60).is_success for reader in readers)


def test_a_lazy_sandbox_behaves_like_a_restored_one(site, image, s3, key):
    with site.run(image, "--lazy", "--from", s3.get_url(key)) as sandbox:
        sh = sandbox.daemon.sh
        assert sh("echo more >>/new/first; cat /app/second; stat -c %h /app/second") == (
            "shared\nmore\n2\n"
        )
        assert sh("su agent -c 'cat /new/private'; ls /app") == "secret\nconfig\nsecond\n"
        os.rename(sandbox.root / "new/deep", sandbox.root / "app/moved")
        os.rename(sandbox.root / "app", sandbox.root / "renamed")
        with (sandbox.root / "zz").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:1] = b"X"
        assert sh("head -1 /zz; cat /renamed/moved/small; rm /new/echo; chmod 0 /new/large") == (
            "X\nsmall\n"
        )
        ok(
            sandbox.daemon.http.post(
                "/archive/export", json={"url": s3.put_url(again := s3.new_key())}
            )
        )
        s3.client.delete_object(Bucket=BUCKET, Key=key)
        target = site.overlay(image)
        sandkeep("restore", s3.get_url(again), target.root)
        assert_same(sandbox.root, target.root)


def test_forks_of_one_archive_are_apart(site, image, s3, key):
    flags, saved = ("--lazy", "--from", s3.get_url(key)), site.base / "fork.tar"
    with site.run(image, *flags, "--save", saved) as one, site.run(image, *flags) as other:
        one.daemon.sh("echo mine >/new/first; rm /zz")
        assert other.daemon.sh("cat /new/first; tail -1 /zz") == "shared\n9\n"
        expected = read_tree(one.root)
    with site.run(image, "--from", saved) as restored:
        assert_same(expected, restored.root)


@pytest.mark.parametrize("fault", ["outage", "expired", "garbage"])
def test_a_failing_store_never_gives_wrong_bytes(site, image, s3, faulty, source, fault):
    def rule(exchange):
        if len(faulty.seen) <= 2:
            return
        if fault == "outage":
            exchange.answer = (503, b"") if len(faulty.seen) < 12 else None
        elif fault == "expired":
            exchange.answer = (403, b"<Error><Message>Request has expired</Message></Error>")
        else:
            exchange.tamper = lambda body: body[::-1]

    faulty.rule, key = rule, s3.new_key()
    sandkeep("export", source.root, s3.put_url(key))
    with site.run(image, "--lazy", "--from", s3.through(faulty.port).get_url(key)) as sandbox:
        if fault == "outage":
            assert_same(source.root, sandbox.root)
            eventually(lambda: restore_status(sandbox)["state"] == "succeeded", 30)
            return
        with pytest.raises(OSError) as failure:
            (sandbox.root / "new/large").read_bytes()
        assert failure.value.errno == errno.EIO
        error = eventually(lambda: restore_status(sandbox).get("error"), 30)
        assert ("expired" if fault == "expired" else "checksum") in error
        reply = sandbox.daemon.http.post("/archive/export", json={"url": s3.put_url(s3.new_key())})
        assert reply.status_code == 500 and "Input/output" in reply.text


def test_the_download_saves_all_but_a_damaged_block(site, image, s3, source):
    sandkeep("export", source.root, s3.put_url(key := s3.new_key()))
    content = bytearray(s3.read(key))
    content[5 << 20] ^= 1
    s3.write(key, bytes(content))
    with site.run(image, "--lazy", "--from", s3.get_url(key)) as sandbox:
        assert "checksum" in eventually(lambda: restore_status(sandbox).get("error"), 30)
        assert restore_status(sandbox)["downloaded"] == len(content) - (1 << 20)

"""Archives to and from MinIO, over a network that fails."""

import itertools
import json
import signal
import subprocess
import threading
import time
from collections import Counter

import pytest

from harness import SANDKEEP, background, eventually, sandkeep
from harness.s3 import BUCKET, minio
from harness.trees import assert_same

INTERNAL_ERROR = b"<Error><Code>InternalError</Code><Message>Try again.</Message></Error>"


@pytest.fixture
def source(site):
    """Enough for three parts."""
    sandbox = site.overlay(site.tree("touch old"))
    sandbox.sh("rm old; head -c 17M /dev/urandom >large; mkdir d; seq 99999 | split -l 500 - d/")
    return sandbox


@pytest.fixture
def assert_restores(site, source):
    def assert_restores(location, **options):
        target = site.overlay(source.lower)
        done = sandkeep("restore", location, target.root, **options)
        assert_same(source.root, target.root)
        return done

    return assert_restores


def is_completion(exchange):
    return exchange.method == "POST" and "uploadId" in exchange.path


@pytest.mark.parametrize("suffix", [".tar", ".tar.zst"])
def test_presigned_urls_and_s3_names(s3, source, assert_restores, suffix):
    key = s3.new_key(f" ü+%&{suffix}")
    sandkeep("export", source.root, s3.put_url(key))
    assert_restores(f"s3://{BUCKET}/{key}", env=s3.env)
    source.sh("echo more >>large")
    sandkeep("export", source.root, f"s3://{BUCKET}/{key}", env=s3.env)
    parts = 3 if suffix == ".tar" else 4
    assert s3.client.head_object(Bucket=BUCKET, Key=key)["ETag"].endswith(f'-{parts}"')
    # As `$(cat url.txt)` gives a URL that was saved on Windows.
    assert_restores(s3.get_url(key) + "\r")


def test_a_small_compressed_archive_takes_one_request(s3, faulty, source, assert_restores):
    source.sh("head -c 30M /dev/zero >large")
    key = s3.new_key(".zst")
    done = sandkeep(
        "export", source.root, f"s3://{BUCKET}/{key}", "--json", env=s3.through(faulty.port).env
    )
    assert [it.method for it in faulty.seen] == ["PUT"]
    assert json.loads(done.stdout)["size"] == len(s3.read(key))
    assert_restores(s3.get_url(key))


def test_tls_is_verified(site, source, assert_restores):
    home = site.directory("minio")
    with minio(home, tls=True) as s3:
        refused = sandkeep("export", source.root, s3.put_url("a"), check=False).stderr
        assert "certificate" in refused and "Signature" not in refused
        env = s3.env | {"SSL_CERT_FILE": str(home / "certs/public.crt")}
        sandkeep("export", source.root, f"s3://{BUCKET}/a", env=env)
        assert_restores(s3.get_url("a"), env=env)


def test_a_download_follows_a_redirect_to_tls(site, faulty, source, assert_restores):
    def redirect(exchange):
        exchange.answer, exchange.extra = (302, b""), {"Location": s3.get_url("a")}

    home, faulty.rule = site.directory("minio"), redirect
    link = f"http://127.0.0.1:{faulty.port}/latest"
    with minio(home, tls=True) as s3:
        env = s3.env | {"SSL_CERT_FILE": str(home / "certs/public.crt")}
        sandkeep("export", source.root, s3.put_url("a"), env=env)
        assert "certificate" in sandkeep("inspect", link, check=False).stderr
        assert_restores(link, env=env)


def test_a_plain_web_server_with_a_password(faulty, source, assert_restores):
    def serve(exchange):
        """Like Express, it refuses a range that is longer than the file."""
        assert exchange.headers["authorization"] == "Basic bWU6cHc="
        if exchange.method == "PUT":
            stored[:], exchange.answer = exchange.body, (201, b"")
        else:
            is_too_long = exchange.headers.get("range", "").startswith("bytes=-")
            exchange.answer = (416, b"") if is_too_long else (200, bytes(stored))

    stored, faulty.rule = bytearray(), serve
    url = f"http://me:pw@127.0.0.1:{faulty.port}/a.tar"
    assert "it is empty" in sandkeep("inspect", url, check=False).stderr
    source.sh("rm -r large d; echo small >new")
    sandkeep("export", source.root, url)
    assert_restores(url)


def test_the_proxy_variables_hold_for_all_but_loopback(s3, faulty, source):
    faulty.rule = lambda exchange: setattr(exchange, "answer", (403, b""))
    env = s3.env | {"HTTP_PROXY": f"http://127.0.0.1:{faulty.port}", "NO_PROXY": "", "no_proxy": ""}
    sandkeep("export", source.root, s3.put_url(s3.new_key()), env=env)
    assert "403" in sandkeep("inspect", "http://store.invalid/a", env=env, check=False).stderr
    assert [it.path for it in faulty.seen] == ["http://store.invalid/a"]


def test_signed_headers_are_sent(s3, source):
    key = s3.new_key()
    url = s3.put_url(key, Metadata={"owner": "me"})
    assert "x-amz-meta-owner" in sandkeep("export", source.root, url, check=False).stderr
    sandkeep("export", source.root, url, "--header", "X-Amz-Meta-Owner: me")
    assert list(s3.client.head_object(Bucket=BUCKET, Key=key)["Metadata"].values()) == ["me"]


@pytest.mark.parametrize(("single", "suffix"), [(True, ""), (False, ""), (False, ".zst")])
def test_every_request_survives_drops_and_errors(
    s3, faulty, source, assert_restores, single, suffix
):
    tries = Counter()

    def fail_thrice(exchange):
        # A resumed download asks for another range each time, with the same end.
        what = (
            exchange.method,
            exchange.path.split("X-Amz-")[0],
            exchange.path.split("partNumber")[-1][:3],
        )
        what += (exchange.headers.get("range", "").split("-")[-1],)
        tries[what] += 1
        if tries[what] == 1:
            exchange.answer = (503, b"")
        elif tries[what] == 2:
            exchange.drop = "before"
        elif tries[what] == 3 and exchange.method == "GET":
            exchange.tamper = lambda body: body[: len(body) // 2]
        elif tries[what] == 3:
            exchange.answer = (400, b"<Error><Code>RequestTimeout</Code></Error>")

    faulty.rule, key, store = fail_thrice, s3.new_key(suffix), s3.through(faulty.port)
    location = store.put_url(key) if single else f"s3://{BUCKET}/{key}"
    log = sandkeep("export", source.root, location, env=store.env).stderr
    log += assert_restores(store.get_url(key)).stderr
    assert max(tries.values()) >= 4 and "trying again" in log and "Signature" not in log
    downloaded = sum(exchange.sent for exchange in faulty.seen if exchange.method == "GET")
    assert downloaded < len(s3.read(key)) + (2 << 20), "a broken download must resume"


def test_parts_and_ranges_go_in_parallel(s3, faulty, source, assert_restores):
    meeting = threading.Barrier(2, timeout=20)
    numbers = {"PUT": itertools.count(), "GET": itertools.count(-2)}
    # The first two parts wait for each other, and so do the first two ranges after the index.
    faulty.rule = lambda it: (
        it.method in numbers and next(numbers[it.method]) in (0, 1) and meeting.wait()
    )
    location, env = f"s3://{BUCKET}/{s3.new_key()}", s3.through(faulty.port).env
    sandkeep("export", source.root, location, env=env)
    assert_restores(location, env=env)
    assert not meeting.broken and next(numbers["GET"]) > 2


def test_a_store_that_ignores_ranges(s3, faulty, source, assert_restores):
    def no_ranges(exchange):
        del exchange.headers["range"]
        if len(faulty.seen) == 1:
            exchange.tamper = lambda body: body[:5_000_000]

    faulty.rule, key = no_ranges, s3.new_key()
    sandkeep("export", source.root, s3.put_url(key))
    assert_restores(s3.through(faulty.port).get_url(key))
    assert len(faulty.seen) == 2


@pytest.mark.parametrize("reply", [INTERNAL_ERROR, b"", b"  \n", b"<html>proxy</html>"])
def test_a_completion_without_its_result_is_tried_again(s3, faulty, source, reply):
    replies = [reply]
    faulty.rule = lambda it: (
        is_completion(it) and replies and setattr(it, "answer", (200, replies.pop()))
    )
    key = s3.new_key()
    sandkeep("export", source.root, f"s3://{BUCKET}/{key}", env=s3.through(faulty.port).env)
    assert not replies and s3.has(key)


@pytest.mark.parametrize("fault", ["part", "completion", "lost reply", "file changes"])
@pytest.mark.parametrize("suffix", [".tar", ".tar.zst"])
def test_a_failed_upload_is_aborted_and_keeps_the_old_archive(s3, faulty, source, fault, suffix):
    if fault == "file changes":
        source.sh("head -c 16M /dev/urandom >>large")  # More than is read before the upload starts.

    def rule(exchange):
        if fault == "part" and "partNumber=2" in exchange.path:
            exchange.answer = (403, b"<Error><Code>AccessDenied</Code></Error>")
        elif fault == "completion" and is_completion(exchange):
            exchange.answer = (200, b"<Error><Code>InvalidPart</Code></Error>")
        elif fault == "lost reply" and is_completion(exchange):
            exchange.drop = "after" if sum(map(is_completion, faulty.seen)) == 1 else ""
        elif fault == "file changes" and "uploads" in exchange.path:
            source.sh("echo late >>large")

    faulty.rule, key = rule, s3.new_key(suffix)
    s3.write(key, b"before")
    env = s3.through(faulty.port).env
    failed = sandkeep("export", source.root, f"s3://{BUCKET}/{key}", env=env, check=False)
    causes = {"part": "AccessDenied", "completion": "InvalidPart", "file changes": "large changed"}
    assert failed.returncode == 1 and causes.get(fault, "outcome is unknown") in failed.stderr
    assert not s3.open_uploads(key)
    assert fault == "lost reply" or s3.read(key) == b"before"


def test_an_interrupted_upload_is_aborted(s3, faulty, source):
    faulty.rule, key = (
        lambda it: it.method == "PUT" and setattr(it, "answer", (503, b"")),
        s3.new_key(),
    )
    argv = (SANDKEEP, "export", source.root, f"s3://{BUCKET}/{key}")
    with background(*argv, env=s3.through(faulty.port).env, stderr=subprocess.DEVNULL) as export:
        eventually(lambda: s3.open_uploads(key))
        export.send_signal(signal.SIGINT)
        assert export.wait(20) == 1
    assert not s3.open_uploads(key) and not s3.has(key)


def test_an_archive_that_is_replaced_during_a_restore_fails_it(site, s3, faulty, source):
    key = s3.new_key()
    sandkeep("export", source.root, s3.put_url(key))
    faulty.rule = lambda _: len(faulty.seen) == 2 and s3.write(key, s3.read(key)[::-1])
    failed = sandkeep("restore", s3.through(faulty.port).get_url(key), site.tree(), check=False)
    assert "was replaced while" in failed.stderr


@pytest.mark.parametrize("suffix", [".tar", ".tar.zst"])
def test_a_head_that_comes_beside_a_large_index_is_checked(
    s3, faulty, source, assert_restores, suffix
):
    source.sh("mkdir many; seq 20000 | split -l1 -a4 - many/")
    sandkeep("export", source.root, s3.put_url(key := s3.new_key(suffix)))

    def heads():
        return [it for it in faulty.seen if it.headers["range"].startswith("bytes=0-")]

    def spoil_the_first(exchange):
        if heads() == [exchange]:
            exchange.tamper = lambda body: body[:600] + bytes([body[600] ^ 1]) + body[601:]

    faulty.rule = spoil_the_first
    url = s3.through(faulty.port).get_url(key)
    sandkeep("inspect", url)
    assert len(faulty.seen) == 4 and len(heads()) == 2
    assert_restores(url)


def test_a_root_without_room_for_the_directories_does_not_wait_for_the_store(
    site, s3, faulty, source
):
    source.sh("mkdir empty{1..99}")
    sandkeep("export", source.root, s3.put_url(key := s3.new_key()))
    over = threading.Event()
    # The tail and the head arrive, and no other block does.
    faulty.rule = lambda _: len(faulty.seen) > 2 and over.wait(60)
    url, root = s3.through(faulty.port).get_url(key), site.tmpfs("nr_inodes=20")
    try:
        failed = sandkeep("restore", url, root, check=False, timeout=20)
    finally:
        over.set()
    assert failed.returncode and "No space left" in failed.stderr and "empty" in failed.stderr


def test_refusals_name_their_cause_and_no_secret(s3, source):
    key = s3.new_key()
    sandkeep("export", source.root, s3.put_url(key))
    s3.write("empty", b"")
    put, get = s3.put_url(key, seconds=1), s3.get_url(key, seconds=1)
    time.sleep(2.1)
    for argv, cause in [
        (("export", source.root, put), "has expired: presign a new URL"),
        (("inspect", get), "has expired: presign a new URL"),
        (("inspect", s3.get_url("absent")), "NoSuchKey"),
        (("inspect", s3.get_url("empty")), "cut short"),
        (("inspect", s3.put_url(key)), "SignatureDoesNotMatch"),
        (("export", source.root, s3.get_url(key)), "SignatureDoesNotMatch"),
    ]:
        failed = sandkeep(*argv, check=False)
        assert failed.returncode == 1 and cause in failed.stderr, failed.stderr
        assert "X-Amz" not in failed.stderr and "?" not in failed.stderr.replace("archive?", "")


def test_a_read_without_keys_says_so(s3):
    keyless = s3.env | {"AWS_ACCESS_KEY_ID": ""}
    failed = sandkeep("inspect", f"s3://{BUCKET}/a.tar", env=keyless, check=False)
    assert "HTTP 403" in failed.stderr and "the request was unsigned" in failed.stderr

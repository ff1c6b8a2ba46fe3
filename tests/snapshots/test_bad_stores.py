"""A store that stalls, resets, expires its URLs or returns garbage, at seeded requests."""

import itertools
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import sandkeep
from harness.daemon import ok
from harness.proxy import proxy
from harness.s3 import BUCKET
from harness.trees import assert_same
from snapshots.archive_api import export, is_writable, status

EXPIRED = (403, b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>")


def flip(chance):
    def tamper(body):
        at = chance.randrange(len(body) or 1)
        return body[:at] + bytes(~byte & 255 for byte in body[at : at + 1]) + body[at + 1 :]

    return tamper


FAULTS = {
    "reset before": lambda chance: {"drop": "before"},
    "reset after": lambda chance: {"drop": "after"},
    "cut": lambda chance: {"tamper": lambda body: body[: chance.randrange(len(body) or 1)]},
    "busy": lambda chance: {"answer": (503, b"")},
    "expired": lambda chance: {"answer": EXPIRED},
    "a page": lambda chance: {"answer": (200, b"<html>Please sign in</html>")},
    "noise": lambda chance: {"answer": (chance.choice([200, 206]), chance.randbytes(5000))},
    "a flipped byte": lambda chance: {"tamper": flip(chance)},
}
# After one of these the job has to succeed, unless it was the reply to a completion that was lost.
PASSING = {"reset before", "cut", "busy"}


def at_request(nth, action):
    """A rule for sandkeep's request number `nth`, and for no repeat of it."""
    numbers = itertools.count()
    return lambda it: (
        "Boto" in it.headers.get("user-agent", "") or next(numbers) == nth and action(it)
    )


@pytest.fixture
def faults(faulty, request):
    """Yields for a sound run, then for each fault, which hits one request of the next run."""

    def faults(rounds=1):
        chance = random.Random(request.node.name)
        yield "busy"
        requests = sum("user-agent" not in it.headers for it in faulty.seen)
        for name in [*FAULTS] * rounds:
            target, changes = chance.randrange(requests), FAULTS[name](chance)
            faulty.rule = at_request(target, lambda it, changes=changes: vars(it).update(changes))
            yield name
        request.node.user_properties.append(("faults", len(FAULTS) * rounds))

    return faults


@pytest.fixture
def changes(changes):
    return changes + "head -c 9000000 /dev/zero >parts"


def assert_fair(fault, error):
    assert fault not in PASSING or "the outcome is unknown" in error, error
    assert any(cause in error for cause in ("expired", "damaged", "failed")), error
    assert "Signature" not in error


@pytest.mark.parametrize("multipart", [False, True])
def test_an_export_is_stored_whole_or_fails(site, image, source, s3, faulty, faults, multipart):
    store = s3.through(faulty.port)
    for fault in faults(2 if multipart else 1):
        key = s3.new_key()
        name = f"s3://{BUCKET}/{key}" if multipart else store.put_url(key)
        done = sandkeep("export", source.root, name, env=store.env, check=False)
        if done.returncode:
            assert_fair(fault, done.stderr)
        if done.returncode == 0 or s3.has(key):
            sandkeep("restore", s3.get_url(key), (target := site.overlay(image)).root)
            assert_same(source.root, target.root)


@pytest.mark.parametrize("suffix", [".tar", ".tar.zst"])
def test_a_restore_is_right_or_fails(site, image, source, s3, faulty, faults, suffix):
    sandkeep("export", source.root, s3.put_url(key := s3.new_key(suffix)))
    for fault in faults(2):
        root = site.overlay(image).root
        done = sandkeep("restore", s3.through(faulty.port).get_url(key), root, check=False)
        if done.returncode:
            assert_fair(fault, done.stderr)
            sandkeep("restore", s3.get_url(key), root)
        assert_same(source.root, root)


@pytest.mark.parametrize("live", [False, True])
def test_the_daemon_is_active_after_any_export_that_fails(
    site, image, changes, s3, faulty, faults, live
):
    box = site.box(image)
    box.overlay.sh(changes)
    with box.serve() as daemon:
        for fault in faults():
            upload = s3.through(faulty.port).multipart(key := s3.new_key(), 3)
            reply = export(daemon, multipart=upload, live=live)
            assert status(daemon)["export"]["uploaded"] == reply.is_success
            if reply.is_success:
                sandkeep("restore", s3.get_url(key), (target := site.overlay(image)).root)
                assert_same(box.overlay.root, target.root)
                ok(daemon.http.post("/archive/resume"))
            else:
                assert_fair(fault, reply.text)
            assert status(daemon)["state"] == "active" and not s3.open_uploads(key)
        assert is_writable(box)


def test_a_redirect_to_a_page_is_no_success(source, s3, faulty):
    def redirect(exchange):
        exchange.answer = (303, b"") if exchange.method == "PUT" else (200, b"")
        exchange.extra = {"Location": "/sign-in"}

    faulty.rule = redirect
    done = sandkeep("export", source.root, s3.through(faulty.port).put_url("a"), check=False)
    assert done.returncode == 1 and "uploading to" in done.stderr


def test_a_reply_before_the_end_of_the_upload_is_no_success(source):
    source.sh("head -c 100M /dev/zero >more-than-a-socket-holds")
    clients = []

    def reply_at_once():
        for answer in ("200 OK", "403 Forbidden"):
            clients.append(listener.accept()[0])
            clients[-1].recv(4096)
            clients[-1].sendall(
                f"HTTP/1.1 {answer}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
            )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reply_at_once, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        assert "HTTP 403" in sandkeep("export", source.root, url, check=False).stderr


def test_a_stalled_request_is_made_again(site, image, source, s3, request):
    """The timeouts are the real ones, so the jobs wait for them side by side."""
    release, kept = threading.Event(), s3.new_key()
    sandkeep("export", source.root, s3.put_url(kept))

    def stalling(nth, job):
        with proxy(s3.port) as faulty:
            faulty.rule = at_request(nth, lambda _: release.wait(150))
            job(s3.through(faulty.port))
            assert len(faulty.seen) > nth + 1

    def restore(store):
        root = roots.pop()
        sandkeep("restore", store.get_url(kept), root)
        assert_same(source.root, root)

    def save(store):
        sandkeep("export", source.root, f"s3://{BUCKET}/{(key := s3.new_key())}", env=store.env)
        sandkeep("inspect", s3.get_url(key), "--verify")

    roots = [site.overlay(image).root for _ in range(3)]
    jobs = [(0, restore), (1, restore), (4, restore), (0, save), (1, save), (3, save)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            list(pool.map(lambda job: stalling(*job), jobs))
        finally:
            release.set()
    request.node.user_properties.append(("faults", len(jobs)))

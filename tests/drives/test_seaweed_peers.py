"""SeaweedFS's own clients share our drives, and its clusters may be locked down."""

import hashlib
import os
import time

import httpx
import pytest

from harness import eventually, run, sandkeep, sh
from harness.drive import drive


@pytest.fixture
def s3(remote):
    with httpx.Client(
        base_url=f"{remote.cluster.s3_url}/drv-data{remote.subpath}/", trust_env=False, timeout=60
    ) as client:
        yield client


def chunks_of(remote, name):
    url = f"{remote.cluster.filer_url}{remote.filer_path}/{name}?metadata=true"
    return httpx.get(url, trust_env=False).json().get("chunks") or []


def is_stored(remote, chunk):
    url = f"http://127.0.0.1:{remote.cluster.volume_port}/{chunk['file_id']}"
    return httpx.head(url, trust_env=False).status_code == 200


def test_weed_mount_and_we_modify_each_others_files(remote):
    edits = """for f in small big; do echo tail >>$f; printf patch | dd of=$f bs=1 seek=3 conv=notrunc; done
        truncate -s 5000000 big; ln small hard; mv d/x d/y; chmod 640 small; setfattr -n user.b -v 2 small"""
    report = "cat small hard d/y; sha1sum big; readlink link; stat -c '%a %h %F' small pipe; getfattr -d small"
    (remote.scratch / "model").mkdir()
    sh(
        """echo little >small; seq 1500000 >big; mkdir d; echo x >d/x; ln -s small link; mkfifo pipe
        setfattr -n user.a -v 1 small; tar --xattrs -cf ../tree.tar .""",
        remote.scratch / "model",
    )
    sh(edits, remote.scratch / "model")
    expected = sh(report, remote.scratch / "model")

    ours, theirs = remote.mount(), remote.scratch / "weed"
    unpack = f"tar --xattrs -xf {remote.scratch}/tree.tar"
    sh(f"mkdir by-us; cd by-us; {unpack}", ours)
    with remote.cluster.weed_mount(remote.filer_path, theirs, "-umask=000"):
        sh(edits, theirs / "by-us")
        sh(f"mkdir by-weed; cd by-weed; {unpack}", theirs)
    sh(edits, ours / "by-weed")
    assert sh(report, remote.mount() / "by-us") == expected
    with remote.cluster.weed_mount(remote.filer_path, theirs, "-umask=000"):
        assert sh(report, theirs / "by-weed") == expected


@pytest.mark.parametrize("size", [11, 600_000, 9_000_000])
def test_the_s3_gateway_and_we_modify_each_others_files(remote, s3, size):
    root, data = remote.mount(), os.urandom(size)
    (root / "ours").write_bytes(data)
    assert s3.get("ours").content == data
    if size < 1 << 20:
        assert s3.get("ours").headers["etag"].strip('"') == hashlib.md5(data).hexdigest()

    tag = s3.put("deep/theirs", content=data, headers={"x-amz-meta-k": "v"}).headers["etag"]
    assert (root / "deep/theirs").read_bytes() == data
    sh("printf more >>deep/theirs; mv deep moved", root)
    reply = s3.get("moved/theirs")
    assert reply.content == data + b"more" and reply.headers["x-amz-meta-k"] == "v"
    assert reply.headers["etag"] not in (tag, '""')

    s3.put("ours", content=b"overwritten").raise_for_status()
    assert (root / "ours").read_bytes() == b"overwritten"
    os.truncate(root / "ours", 4)
    assert s3.get("ours").content == b"over"


@pytest.mark.parametrize(
    "edit",
    [
        "echo more >>f",
        "truncate -s 3 f",
        "ln f g",
        "truncate -s 0 f; truncate -s 9 f",
        "truncate -s 99 f",
    ],
)
def test_inline_files_survive_what_corrupts_them_in_weed_mount(remote, s3, edit):
    root = remote.mount()
    httpx.put(
        f"{remote.cluster.filer_url}{remote.filer_path}/f", content=b"inline", trust_env=False
    ).raise_for_status()
    assert chunks_of(remote, "f") == [] and (root / "f").read_bytes() == b"inline"
    expected = sh(f"printf inline >f; {edit}; cat f", remote.scratch)
    sh(edit, root)
    assert (remote.mount() / "f").read_text() == s3.get("f").text == expected


def test_chunks_are_freed_when_nothing_needs_them_and_no_sooner(remote):
    root = remote.mount()
    names = ["rewritten", "removed", "open", "linked", "last"]
    for name in names:
        (root / name).write_text(name)
    chunks = {name: chunks_of(remote, name)[0] for name in names}
    with open(root / "open"):
        sh("rm open; ln linked other; ln linked third; rm third; echo x >x; mv x linked", root)
        sh("echo new >rewritten; rm removed; ln last twin; rm last twin", root)
        eventually(
            lambda: (
                not any(
                    is_stored(remote, chunks[name]) for name in ("rewritten", "removed", "last")
                )
            )
        )
        assert is_stored(remote, chunks["open"]) and is_stored(remote, chunks["linked"])
    eventually(lambda: not is_stored(remote, chunks["open"]))
    assert sh("stat -c %h other; cat other", remote.mount()) == "1\nlinked"


def test_many_small_appends_do_not_pile_up_chunks(remote):
    expected = sh("for i in $(seq 150); do echo $i | tee -a log; done", remote.mount())
    assert len(chunks_of(remote, "log")) <= 34
    assert (remote.mount() / "log").read_text() == expected


def test_a_file_whose_chunks_the_filer_folded_into_a_manifest(remote):
    with open(remote.mount() / "f", "wb", buffering=0) as file:
        for number in range(10_050):
            os.pwrite(file.fileno(), b"x", number * 200_000)
    assert any(chunk.get("is_chunk_manifest") for chunk in chunks_of(remote, "f"))
    os.truncate(remote.mount() / "f", 1_000_001)
    assert (remote.mount() / "f").read_bytes() == (b"x" + bytes(199_999)) * 5 + b"x"


def test_a_subpath_mount_tells_the_filer_to_keep_emptied_directories(remote):
    remote.mount()
    url = f"{remote.cluster.filer_url}/buckets/drv-data?metadata=true"
    assert "Seaweed-X-Amz-Allow-Empty-Folders" in httpx.get(url, trust_env=False).json()["Extended"]


def test_names_that_s3_would_fold_together_are_separate_drives(remote):
    for name in ("Ab_c", "ab_c", "x" * 128):
        with drive(remote.store, remote.scratch / "m", name=name) as mount:
            assert os.listdir(mount.path) == []
            (mount.path / "mine").mkdir()


def test_the_proxy_serves_a_host_that_reaches_only_the_filer(remote):
    host, data = remote.host(volumes=False), os.urandom(9 << 20)
    with open(remote.mount(host=host, options="?proxy=true") / "f", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    assert (remote.mount(host=host, options="?proxy=true") / "f").read_bytes() == data


@pytest.mark.parametrize("proxy", ["false", "true"])
def test_tls_tokens_and_encryption(clusters, scratch, proxy):
    cluster = clusters.secured.ready()
    store = f"{cluster.store}?proxy={proxy}&security={cluster.home}/security.toml"
    text = f"plain text {time.time()}\n".encode() * 200_000
    with drive(store, scratch / "m") as mount:
        (mount.path / "ours").write_bytes(text)
    with cluster.weed_mount("/buckets/drv-data", scratch / "weed"):
        assert (scratch / "weed/ours").read_bytes() == text
        (scratch / "weed/theirs").write_bytes(text)
    with drive(store, scratch / "m") as mount:
        assert (mount.path / "ours").read_bytes() == (mount.path / "theirs").read_bytes() == text
    assert run("grep", "-rqF", text[:20].decode(), cluster.home, check=False).returncode == 1


def test_a_secured_cluster_refuses_a_client_without_its_certificate(clusters, scratch):
    done = sandkeep(
        "drive",
        "mount",
        "data",
        scratch / "m",
        "--store",
        clusters.secured.ready().store,
        check=False,
    )
    assert done.returncode == 1 and "cannot reach SeaweedFS" in done.stderr

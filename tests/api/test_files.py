"""Blaxel's file and tree routes."""

import http.client
import itertools
import os
import random
import socket
import threading
from urllib.parse import quote

import pytest

from harness import eventually, mounted, run, sh
from harness.daemon import half_sent, ok, open_files, peak_memory, refused, serve
from harness.kernel import XATTRS

BYTES = {"Accept": "application/octet-stream"}
FORM = "Content-Type: multipart/form-data; boundary=B"
FILE_FIELD = b'--B\r\nContent-Disposition: form-data; name="file"\r\n\r\n'


def write(daemon, path, content="new", **fields):
    return daemon.http.put(f"/filesystem/{path}", json={"content": content, **fields})


def mode(path):
    return path.lstat().st_mode & 0o7777


def test_every_spelling_of_a_path(daemon, work):
    sh("mkdir a treehouse; echo 1 >a/b; echo 2 >treehouse/c", work)
    absolute = f"{work}/a/b"
    for route, shown in {
        "/filesystem/a/b": "a/b",
        "/filesystem/a%2Fb": "a/b",
        "/filesystem/a//b": "a/b",
        f"/filesystem/{absolute}": absolute,
        f"/filesystem/{quote(absolute, safe='')}": absolute,
        f"/filesystem%2F{absolute[1:]}": absolute,
        f"/filesystem/{work}%2Fnope%2F..%2Fa%2Fb": absolute,
    }.items():
        found = daemon.get(route)
        assert (found["content"], found["path"], found["name"]) == ("1\n", shown, "b"), route
    assert daemon.get("/filesystem/treehouse/c")["content"] == "2\n"
    assert daemon.get("/filesystem")["path"] == daemon.get("/filesystem/")["path"] == str(work)
    assert daemon.get(f"/filesystem/tree%2F{str(work)[1:]}/a")["files"][0]["path"] == absolute


def test_a_relative_path_called_tree_is_never_taken_for_the_root(daemon, work):
    ok(write(daemon, "tree%2Fa"))
    assert (work / "tree/a").read_text() == "new"
    assert daemon.get("/filesystem/tree")["path"] == "tree"
    refused(write(daemon, f"tree{work}/b"), 400, "absolute path")
    assert not (work / "b").exists()


def test_workdir_and_home(scratch, work):
    with serve(env={"WORKDIR": work, "HOME": scratch}, cwd=scratch) as daemon:
        ok(write(daemon, "a"))
        assert ok(write(daemon, "~/b"))["path"] == f"{scratch}/b"
        assert daemon.sh("cat work/a b") == "newnew"


def test_listing(daemon, work):
    sh("mkdir d/ d/z d/y; echo hi >d/b; ln -s z d/a; chown 4321:0 d/b; chmod 4750 d/b", work)
    sh("touch -d @1700000000.123456789 d/b", work)
    listing = daemon.get("/filesystem/d")
    assert (listing["name"], listing["path"]) == ("d", "d")
    assert listing["subdirectories"] == [{"name": n, "path": f"d/{n}"} for n in "yz"]
    link, file = listing["files"]
    assert (link["name"], link["permissions"]) == ("a", "777")
    assert file == {
        "name": "b",
        "path": "d/b",
        "permissions": "4750",
        "size": 3,
        "lastModified": "2023-11-14T22:13:20.123456789Z",
        "owner": "4321",
        "group": "root",
    }
    assert daemon.get("/filesystem/d/y") == {
        "name": "y",
        "path": "d/y",
        "files": [],
        "subdirectories": [],
    }
    headers = daemon.http.head("/filesystem/d/b").headers
    assert [
        headers[key] for key in ("x-file-type", "x-file-mode", "content-length", "last-modified")
    ] == ["file", "4750", "3", "Tue, 14 Nov 2023 22:13:20 GMT"]
    assert daemon.http.head("/filesystem/d/a").headers["x-file-type"] == "directory"
    missing = daemon.http.head("/filesystem/nope")
    assert missing.status_code == 200 and "x-file-type" not in missing.headers


@pytest.mark.parametrize("stamp", ["-99999999999999", "-1.5", "99999999999999"])
def test_any_modification_time_can_be_served(daemon, work, stamp):
    sh(f"echo >f; touch -d @{stamp} f", work)
    assert daemon.get("/filesystem/f")["content"] == "\n"
    assert daemon.http.get("/filesystem/f", headers=BYTES).content == b"\n"


def test_accept_chooses_bytes_or_json(daemon, work):
    (work / "p.html").write_text("<p>")
    for accept, is_raw in {
        "": False,
        "*/*": False,
        "text/html, */*": False,
        "text/html": True,
        "application/json, application/octet-stream": True,
    }.items():
        reply = daemon.http.get("/filesystem/p.html", headers={"Accept": accept})
        assert (reply.text == "<p>") == is_raw, accept
    headers = daemon.http.get("/filesystem/p.html?download=true").headers
    assert headers["content-type"] == "text/html"
    assert headers["content-disposition"] == 'attachment; filename="p.html"'
    assert (headers["cache-control"], headers["x-content-type-options"]) == ("no-store", "nosniff")


def test_a_name_stays_text(daemon, work):
    name = b'a"\r\nX-Evil: 1 %\xff?'
    ok(write(daemon, quote(name)))
    assert os.listdir(bytes(work)) == [name]
    reply = daemon.http.get(f"/filesystem/{quote(name)}", headers=BYTES)
    assert reply.text == "new" and "x-evil" not in reply.headers
    assert daemon.get("/filesystem/")["files"][0]["name"] == name.decode(errors="replace")


def test_json_content_equals_a_lossy_decoding(daemon, work):
    generator = random.Random(1)
    pieces = [
        "é".encode(),
        "€".encode(),
        "😀".encode(),
        b'"',
        b"\\",
        b"\n",
        b"\0",
        b"\xff",
        b"\xe2\x82",
    ]
    for count in (0, 1, 50, 400_000):
        data = b"".join(generator.choices(pieces, k=count))
        (work / "f").write_bytes(data)
        assert daemon.get("/filesystem/f")["content"] == data.decode(errors="replace")


# ramfs is not among the filesystems that are sent without a copy.
@pytest.mark.parametrize("filesystem", ["tmpfs", "ramfs"])
@pytest.mark.parametrize("size", [1000, 5_000_003])
def test_ranges(daemon, work, filesystem, size):
    data = random.Random(size).randbytes(size)
    with mounted(work / "m", "-t", filesystem, "test") as mount:
        (mount / "f").write_bytes(data)

        def get(**headers):
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            return daemon.http.get("/filesystem/m/f", headers=BYTES | named)

        assert get().content == get(range="bytes=5-2").content == data
        assert daemon.http.head("/v1/files/m/f").headers["content-length"] == str(size)
        for spec, start, end in (
            ("7-9", 7, 10),
            ("3-", 3, size),
            ("-900", size - 900, size),
            ("1-9999999", 1, size),
        ):
            reply = get(range=f"bytes={spec}")
            assert (reply.status_code, reply.content) == (206, data[start:end])
            assert reply.headers["content-range"] == f"bytes {start}-{end - 1}/{size}"
        refused(get(range=f"bytes={size}-"), 416, "outside")
        stamp, past = get().headers["last-modified"], "Tue, 14 Nov 2023 22:13:20 GMT"
        assert get(if_modified_since=stamp).status_code == 304
        assert (
            get(if_modified_since=past).content
            == get(range="bytes=1-2", if_range=past).content
            == data
        )
        assert get(range="bytes=1-2", if_range=stamp).content == data[1:3]


def test_pipelined_downloads_keep_their_own_bytes(daemon, work):
    contents = {
        name: random.Random(name).randbytes(size)
        for name, size in zip("abc", (70_000, 3_000_000, 10), strict=True)
    }
    for name, data in contents.items():
        (work / name).write_bytes(data)
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=30) as client:
        client.sendall(
            "".join(
                f"GET /v1/files/{name} HTTP/1.1\r\nHost: localhost\r\n\r\n" for name in "abacb"
            ).encode()
        )
        stream = client.makefile("rb")
        for name in "abacb":
            assert b" 200 " in stream.readline()
            length = int(http.client.parse_headers(stream)["content-length"])
            assert stream.read(length) == contents[name]


def test_a_file_that_shrinks_breaks_its_download(daemon, work):
    run("truncate", "-s", "1G", work / "f")
    with daemon.http.stream("GET", "/filesystem/f", headers=BYTES) as reply:
        os.truncate(work / "f", 0)
        with pytest.raises(Exception, match="without sending complete message body"):
            reply.read()


def test_special_files(daemon, work):
    os.mkfifo(work / "pipe")
    for path in ("pipe", "/dev/zero"):
        refused(daemon.http.get(f"/filesystem/{path}"), 422, "not a regular file")
    refused(write(daemon, "pipe"), 422, "not a regular file")
    assert daemon.get("/filesystem//proc/version")["content"].startswith("Linux")
    sysctl = "/proc/sys/kernel/pid_max"
    assert daemon.get(f"/filesystem/{sysctl}")["content"] == run("cat", sysctl).stdout


def test_a_write_without_content_empties_no_file(daemon, work):
    sh("echo old >f", work)
    for body in ({"contents": "new"}, {"content": None}, {"permissions": "0600"}):
        refused(daemon.http.put("/filesystem/f", json=body), 400, "content is missing")
    assert (work / "f").read_text() == "old\n"
    ok(daemon.http.put("/filesystem/g", json={}))
    ok(write(daemon, "f", ""))
    assert sh("cat f g", work) == ""


def test_a_write_makes_parents_and_sets_the_mode_of_a_new_file(daemon, work):
    assert "success" in ok(write(daemon, "a/b/c"))["message"]
    ok(write(daemon, "x", permissions="0777"))
    ok(daemon.http.put("/filesystem/y", files={"file": b"\xff"}, data={"permissions": "600"}))
    late = (
        FILE_FIELD
        + b'z\r\n--B\r\nContent-Disposition: form-data; name="permissions"\r\n\r\n0700\r\n--B--\r\n'
    )
    ok(daemon.http.put("/filesystem/z", content=late, headers=[FORM.split(": ")]))
    for _ in range(2):
        ok(daemon.http.put("/filesystem/d/e", json={"isDirectory": True, "permissions": "1777"}))
    modes = [mode(work / name) for name in ("a/b", "a/b/c", "x", "y", "z", "d/e")]
    assert modes == [0o755, 0o644, 0o777, 0o600, 0o700, 0o1777]
    assert ((work / "y").read_bytes(), (work / "z").read_bytes()) == (b"\xff", b"z")


def test_a_form_may_be_split_anywhere(daemon, work):
    generator = random.Random(2)
    head = (
        b'preamble\r\n--B\r\ncontent-disposition: form-data; filename="; name=x"; name=file\r\n\r\n'
    )
    for _ in range(60):
        data = b"".join(generator.choices([b"\r", b"\n", b"\r\n--", b"-", b"x", b"x--B"], k=30))
        body = head + data + b"\r\n--B--\r\nepilogue"
        cuts = [0, *sorted(generator.sample(range(1, len(body)), 40)), len(body)]
        chunks = (body[start:end] for start, end in itertools.pairwise(cuts))
        ok(daemon.http.put("/filesystem/f", content=chunks, headers=[FORM.split(": ")]))
        assert (work / "f").read_bytes() == data


def test_a_write_changes_nothing_but_the_content(daemon, work):
    sh(
        f"""echo old >f; chown 12:34 f; chmod 2750 f; setfacl -m u:56:r f
        setfattr -n {XATTRS}.k -v v f; echo old >plain; setfacl -d -m u:78:rw .
        ln -s f link; ln -s new/target dangling; echo old old >one; ln one two; touch bound; echo old old >source""",
        work,
    )
    describe = "stat -c '%a %u %g' f plain; getfattr -d -m - f plain"
    before = sh(describe, work)
    run("mount", "--bind", work / "source", work / "bound")
    for name in ("link", "plain", "dangling", "one", "bound"):
        ok(write(daemon, name, permissions="0666"))
    assert sh("cat f plain new/target two source", work) == "new" * 5
    assert sh(describe, work) == before
    assert (work / "link").is_symlink() and (work / "dangling").is_symlink()
    assert not list(work.glob(".*"))


def test_a_reader_never_sees_half_a_write(daemon, work):
    versions = [letter * 300_000 for letter in "ab"]
    ok(write(daemon, "f", versions[0]))
    writer = threading.Thread(target=lambda: [write(daemon, "f", it) for it in versions * 10])
    writer.start()
    while writer.is_alive():
        assert (work / "f").read_text() in versions


def test_a_failed_upload_leaves_the_old_file(daemon, work):
    with mounted(work / "small", "-t", "tmpfs", "-o", "size=1m", "small") as small:
        (small / "f").write_text("old")
        with half_sent(daemon, "/filesystem/small/f", FILE_FIELD + bytes(9000), FORM):
            eventually(lambda: open_files(daemon, work))
        eventually(lambda: not open_files(daemon, work))
        refused(
            daemon.http.put("/filesystem/small/f", files={"file": bytes(30 << 20)}), 422, "no space"
        )
        refused(
            daemon.http.put("/v1/files/small/f?append=true", content=bytes(600_000)),
            507,
            "no space",
        )
        for body, cause in {
            FILE_FIELD + b"cut short": "invalid form",
            b"--B--\r\n": "file field is required",
            FILE_FIELD + b"1\r\n" + FILE_FIELD + b"2\r\n--B--\r\n": "two file fields",
            b"--B\r\n" + b"h" * (8 << 20): "1 MiB",
        }.items():
            refused(
                daemon.http.put("/filesystem/small/f", content=body, headers=[FORM.split(": ")]),
                400,
                cause,
            )
        for body, cause in {
            b"": "no body",
            b"{": "invalid JSON",
            b"[]": "object",
            b'{"permissions":"9"}': "permissions",
        }.items():
            refused(daemon.http.put("/filesystem/small/f", content=body), 400, cause)
        refused(daemon.http.put("/filesystem/small/f", content=b" " * (65 << 20)), 413, "64 MiB")
        assert os.listdir(small) == ["f"] and (small / "f").read_text() == "old"


def test_big_bodies_take_constant_memory(daemon, work):
    ok(daemon.http.put("/filesystem/f", files={"file": b"warm up"}))
    before = peak_memory(daemon)
    sh(
        f"head -c 150M /dev/zero | tr '\\0' x >big; curl -sf -XPUT -F file=@big {daemon.url}/filesystem/f",
        work,
    )
    sh(f"curl -sf {daemon.url}/filesystem/f?download=true | cmp - big", work)
    os.truncate(work / "f", 40 << 20)
    assert int(sh(f"curl -sf {daemon.url}/filesystem/f | wc -c")) > 40 << 20
    assert peak_memory(daemon) - before < 24 << 20


def test_errors(daemon, work):
    sh("touch f; mkdir d; ln -s loop loop", work)
    refused(daemon.http.get("/filesystem/nope"), 404, "nope: not found")
    refused(daemon.http.get("/filesystem/f/below"), 404)
    refused(daemon.http.get("/filesystem/loop"), 422, "symbolic links")
    refused(daemon.http.get("/filesystem/a%00b"), 400, "NUL")
    refused(daemon.http.get("/filesystem/" + "a/" * 3000), 400, "longer than")
    refused(daemon.http.get("/filesystem/f?download=maybe"), 400, "download")
    refused(write(daemon, "d"), 422, "is a directory")
    refused(write(daemon, "f/below"), 422, "not a directory")
    refused(write(daemon, "f", isDirectory=True), 422, "exists")
    refused(daemon.http.patch("/filesystem/f"), 405, "PATCH")
    unknown = daemon.http.get("/filesystems")
    assert unknown.status_code == 404 and unknown.headers["content-type"].startswith("text/plain")
    assert daemon.http.options("/filesystem/f").status_code == 204
    assert daemon.http.head("/process/any/logs/stream").status_code == 200


def test_delete(daemon, work):
    sh("mkdir -p keep d/e empty; touch keep/k d/e/f; ln -s ../keep d/link; ln -s keep link", work)
    refused(daemon.http.delete("/filesystem/d"), 422, "not empty")
    for path in ("link?recursive=true", "empty", "d?recursive=true"):
        assert "success" in ok(daemon.http.delete(f"/filesystem/{path}"))["message"]
    assert sh("find . -mindepth 1", work).split() == ["./keep", "./keep/k"]
    refused(daemon.http.delete("/filesystem/d"), 404)
    refused(daemon.http.delete("/filesystem/?recursive=true"), 422, "working directory")
    refused(daemon.http.delete("/v1/files/keep%2F..?recursive=true"), 400, "ends in ..")
    assert (work / "keep/k").exists()


def test_the_home_directory_is_not_deleted_for_want_of_a_name(flags, work):
    with serve(*flags, env={"HOME": work}) as daemon:
        refused(daemon.http.delete("/filesystem/~%2F?recursive=true"), 422, "without its name")
    assert work.exists()


def test_delete_enters_no_other_mount(daemon, work):
    with mounted(work / "d/drive", "-t", "tmpfs", "drive") as drive:
        (drive / "shared").touch()
        refused(daemon.http.delete("/filesystem/d?recursive=true"), 422, "d/drive")
        assert (drive / "shared").exists()


def test_the_root_cannot_be_deleted(jail):
    root, inside = jail
    with serve(**inside) as daemon:
        for route in ("/filesystem//", "/filesystem/tree/", "/filesystem/"):
            refused(daemon.http.delete(f"{route}?recursive=true"), 422, "refusing")
    assert (root / "etc/passwd").exists()


def test_depth_is_no_limit_to_searching_or_deleting(daemon, work):
    descriptor = os.open(work, os.O_RDONLY)
    for _ in range(2500):
        os.mkdir("dd", dir_fd=descriptor)
        parent, descriptor = descriptor, os.open("dd", os.O_RDONLY, dir_fd=descriptor)
        os.close(parent)
    os.mknod("leaf", dir_fd=descriptor)
    os.close(descriptor)
    assert daemon.get("/filesystem-find/")["matches"] == [
        {"path": "dd/" * 2500 + "leaf", "type": "file"}
    ]
    ok(daemon.http.delete("/filesystem/dd?recursive=true"))
    assert os.listdir(work) == []


def test_tree_write_list_and_delete(daemon, work):
    route = f"/filesystem/tree{work}/t"
    listing = ok(daemon.http.put(route, json={"files": {"a": "1", "/sub/b": "2"}}))
    assert listing == daemon.get(route)
    assert [it["path"] for it in listing["files"] + listing["subdirectories"]] == [
        f"{work}/t/a",
        f"{work}/t/sub",
    ]
    refused(
        daemon.http.put(route, json={"files": {"a": "changed", "x/../../out": ""}}),
        400,
        "x/../../out",
    )
    assert sh("cat t/a t/sub/b; ls", work) == "12t\n"
    refused(daemon.http.get(f"{route}/a"), 400)
    refused(daemon.http.delete(route), 422, "not empty")
    ok(daemon.http.delete(f"{route}?recursive=true"))
    refused(daemon.http.get(route), 400, "not found")
    refused(daemon.http.delete(route), 422, "not found")


def test_recursive_tree(daemon, work):
    sh(
        "mkdir -p .git node_modules/x; echo 1 >.git/a.js; echo 22 >node_modules/x/b.js; seq 99999 >c; ln -s c d; ln -s .git e",
        work,
    )
    route = f"/filesystem/tree{work}"

    def read(**options):
        tree = daemon.get(route, recursive=True, **options)
        assert tree["recursive"] is True
        return {it["path"].removeprefix(f"{work}/"): it.get("content") for it in tree["files"]}

    numbers = (work / "c").read_text()
    assert read(content=True) == {
        ".git/a.js": "1\n",
        "c": numbers,
        "d": numbers,
        "e": None,
        "node_modules/x/b.js": "22\n",
    }
    assert read(patterns="*.js", excludeHidden=True) == {"node_modules/x/b.js": None}
    assert read(patterns="*.js", excludeDirs="x", maxFiles=1, content=True, maxBytes=2) == {
        ".git/a.js": "1\n"
    }
    assert len(daemon.get(route, recursive=True)["subdirectories"]) == 3
    for option in ("maxFiles=4", "content=true&maxBytes=600000"):
        refused(daemon.http.get(f"{route}?recursive=true&{option}"), 422, "limit exceeded")
    for option in (
        "maxFiles=0",
        "maxFiles=100001",
        "maxBytes=999999999",
        "patterns=[",
        "content=2",
    ):
        refused(daemon.http.get(f"{route}?recursive=true&{option}"), 400)


def test_a_destination_with_a_final_slash_is_a_directory(daemon, work):
    sh("echo a >a; echo b >b", work)
    for name in "ab":
        ok(daemon.http.post("/filesystem-copy", json={"source": name, "destination": "copied/"}))
        ok(daemon.http.post(f"/v1/files/{name}:move?destination=moved/&overwrite=true"))
    assert sh("cat copied/a copied/b moved/a moved/b", work).split() == list("abab")


def test_copy_places_files_as_cp_does(daemon, work):
    prepare = """mkdir -p src/ro/deep into merge/src/ro; echo 1 >src/f; echo 2 >src/ro/deep/g; chmod 755 src/f
        ln -s f src/link; mkfifo src/q; chmod 555 src/ro; echo old >merge/src/f; touch merge/src/own; echo old >old
        ln -s src/ro alias; mkdir other; mkdir -m 2775 team"""
    pairs = [
        ("src", "new"),
        ("src", "into"),
        ("src", "team"),
        ("src", "merge"),
        ("src/f", "old"),
        ("src/link", "l"),
        ("src/ro/.", "into"),
        ("alias/.", "other"),
    ]
    for side in ("ours", "theirs"):
        sh(f"mkdir {side}; cd {side}; {prepare}", work)
    for source, destination in pairs:
        run("cp", "-r", source, destination, cwd=work / "theirs")
        ok(
            daemon.http.post(
                "/filesystem-copy",
                json={"source": f"ours/{source}", "destination": f"ours/{destination}"},
            )
        )
    describe = "find . -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs cat"
    assert sh(describe, work / "ours") == sh(describe, work / "theirs")


def test_a_refused_copy_leaves_nothing(daemon, work):
    sh("mkdir d; head -c 2M /dev/zero >d/big; echo old >f; ln -s d link", work)

    def copy(source, destination):
        return daemon.http.post(
            "/filesystem-copy",
            json={"source": source, "destination": destination, "noOverwrite": True},
        )

    assert copy("d/big", "f").json()["code"] == "FILE_ALREADY_EXISTS"
    refused(copy("d/big", "f"), 409, "exists")
    refused(copy("d", "link/inner"), 422, "itself")
    refused(copy("nope", "g"), 422, "not found")
    with mounted(work / "small", "-t", "tmpfs", "-o", "size=1m", "small") as small:
        refused(copy("d", "small"), 422, "no space")
        assert os.listdir(small) == []
    assert sh("cat f; ls -A d", work) == "old\nbig\n"

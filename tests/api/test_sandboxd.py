"""sandboxd's REST routes."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

from harness import background, eventually, mounted, sh
from harness.daemon import half_sent, ok, open_files, refused, serve

FILES = "/v1/files/"


def test_write_read_list_delete(daemon, work):
    assert daemon.http.put(f"{FILES}d/a%3Ab", content=b"\xff").status_code == 204
    ok(daemon.http.put(f"{FILES}d%2Frun?mode=0755", files={"file": b"form"}))
    sh(
        "ln -s run d/link; ln -s nope d/dangling; ln -s /etc d/out; mkdir d/sub; touch -d @1700000000.9 d/*:b",
        work,
    )
    for path in ("d/a:b", f"%2F{str(work)[1:]}/d/a:b", "%2Fd/a:b"):
        assert daemon.http.get(FILES + path).content == b"\xff"
    listing = daemon.get(f"{FILES}d")
    assert listing["path"] == "/d" and daemon.get(FILES)["path"] == "/"
    assert listing["entries"][0] == {
        "name": "a:b",
        "size": 1,
        "type": "file",
        "modified_at": "2023-11-14T22:13:20Z",
        "mode": "0644",
    }
    assert [(it["name"], it["type"], it["mode"]) for it in listing["entries"][1:]] == [
        ("link", "file", "0755"),
        ("run", "file", "0755"),
        ("sub", "directory", "0755"),
    ]
    assert [daemon.http.head(FILES + it).status_code for it in ("d", "d/run", "nope")] == [
        200,
        200,
        404,
    ]

    assert daemon.http.delete(f"{FILES}d/link").status_code == 204
    assert (work / "d/run").read_text() == "form"
    refused(daemon.http.delete(f"{FILES}d"), 409, "not empty")
    refused(daemon.http.delete(f"{FILES}nope"), 404)
    refused(daemon.http.delete(FILES), 409, "root")
    ok(daemon.http.delete(f"{FILES}?recursive=true"))
    assert os.listdir(work) == []


def test_write_options(daemon, work):
    def put(target, content=b"", **headers):
        return daemon.http.put(FILES + target, content=content, headers=headers)

    for query, expected in (("?mode=0600", "600"), ("", "600"), ("?mode=0444", "444")):
        ok(put(f"f{query}", iter([b"chun", b"ked"])))
        assert sh("cat f; stat -c %a f", work) == f"chunked{expected}\n"
    refused(put("f", **{"If-None-Match": "*"}), 412, "exists")
    refused(put("a/b?type=directory"), 404)
    for _ in range(2):
        ok(put("a/b?type=directory&parents=true"))
    refused(put("f?type=directory"), 409)
    for target in (
        "a",
        "",
        "f/below",
        "g?mode=755",
        "g?mode=4755",
        "g?mode=0788",
        "g?type=pipe",
        "g?append=2",
    ):
        refused(put(target), 400)
    assert sorted(os.listdir(work)) == ["a", "f"]


def test_racing_writers(daemon, work):
    def put(target, letter, headers=None):
        return daemon.http.put(
            FILES + target, content=letter * 200_000, headers=headers
        ).status_code

    with ThreadPoolExecutor(8) as pool:
        created = list(pool.map(lambda it: put("once", it, {"If-None-Match": "*"}), "abcdefgh"))
        assert set(pool.map(lambda it: put("log?append=true", it), "abcdefgh")) == {204}
    assert sorted(created) == [204] + [412] * 7
    assert (work / "once").read_text() == "abcdefgh"[created.index(204)] * 200_000
    assert sorted(sh("tr -s a-h <log", work)) == list("abcdefgh")
    with half_sent(daemon, f"{FILES}log?append=true", b"never"):
        eventually(lambda: open_files(daemon, work))
    eventually(lambda: not open_files(daemon, work))
    assert (work / "log").stat().st_size == 8 * 200_000


def test_move_and_copy(daemon, work):
    def post(source, action, destination, **options):
        return daemon.http.post(
            f"{FILES}{source}:{action}", params={"destination": destination, **options}
        )

    sh(
        "mkdir d; echo 1 >d/f; echo 2 >g; echo 3 >x:move; chown 12:34 d/f; touch -d @5.5 d/f; ln -s f d/l",
        work,
    )
    ok(post("d", "copy", "new/d"))
    ok(post("x%3Amove", "move", "new/x"))
    for action in ("move", "copy"):
        refused(post("g", action, "new/x"), 409, "exists")
        refused(post("g", action, "new/d", overwrite=True), 409)
        refused(post("d", action, "d/inner"), 400, "itself")
        refused(post("nope", action, "y"), 404)
        refused(post("g", action, ""), 400, "destination")
    ok(post("g", "move", "new/x", overwrite=True))
    with mounted(work / "other", "-t", "tmpfs", "other"):
        ok(post("d", "move", "other/d"))
        assert sh("stat -c '%u %g %.1Y' other/d/f; readlink other/d/l", work) == "12 34 5.5\nf\n"
    assert sh("cat new/d/l new/x; ls", work) == "1\n2\nnew\nother\n"
    refused(daemon.http.post(f"{FILES}new"), 405, ":move")


def test_a_move_to_another_mount_keeps_links_xattrs_and_sockets(daemon, work):
    sh("mkdir d; echo 1 >d/f; ln d/f d/g; setfacl -m u:7:r d/f; setfattr -n trusted.a -v b d", work)
    os.mknod(work / "d/socket", stat.S_IFSOCK | 0o600)
    describe = "stat -c '%n %F %h %a' *; getfattr -dm- . *"
    before = sh(describe, work / "d")
    with mounted(work / "other", "-t", "tmpfs", "other"):
        ok(daemon.http.post(f"{FILES}d:move", params={"destination": "other/d"}))
        assert sh(describe, work / "other/d") == before


def test_a_symlink_never_replaces_the_file_that_it_leads_to(daemon, work):
    sh("echo kept >f; ln -s f link; ln -s link far", work)
    for source in ("link", "far"):
        for action in ("move", "copy"):
            reply = daemon.http.post(f"{FILES}{source}:{action}?destination=f&overwrite=true")
            refused(reply, 400, "itself")
    assert sh("cat far", work) == "kept\n"


def test_a_move_tells_apart_files_of_two_layers_with_one_inode_number(daemon, work):
    with (
        mounted(work / "lower", "-t", "tmpfs", "lower") as lower,
        mounted(work / "upper", "-t", "tmpfs", "upper") as upper,
    ):
        sh("mkdir d pad; echo low >d/a; ln d/a d/b", lower)
        sh("mkdir top top/d; echo high >top/d/x; ln top/d/x top/d/y; mkdir work", upper)
        assert (lower / "d/a").stat().st_ino == (upper / "top/d/x").stat().st_ino
        layers = f"xino=off,lowerdir={lower},upperdir={upper}/top,workdir={upper}/work"
        with mounted(work / "merged", "-t", "overlay", "-o", layers, "overlay"):
            ok(daemon.http.post(f"{FILES}merged/d:move", params={"destination": "d"}))
    assert sh("cat a b x y", work / "d").split() == ["low", "low", "high", "high"]


def test_a_move_to_a_mount_without_hard_links_copies_them(flags, work):
    sh("mkdir d; echo 1 >d/f; ln d/f d/g", work)
    fault = ("strace", "-fqq", "-o/dev/null", "-einject=linkat:error=EPERM")
    with mounted(work / "other", "-t", "tmpfs", "other"), serve(*flags, prefix=fault) as daemon:
        ok(daemon.http.post(f"{FILES}d:move", params={"destination": "other/d"}))
        assert sh("cat f g", work / "other/d") == "1\n1\n"


def test_nothing_outside_the_root_can_be_reached(daemon, work, scratch):
    sh(
        f"""mkdir outside; echo secret >outside/f; cd work; echo ok >ok
        ln -s ../outside up; ln -s {scratch}/outside abs; ln -s ../outside/f file; ln -s {scratch}/outside/new dangling""",
        scratch,
    )
    for path in ("..%2Foutside%2Ff", "up/f", "abs/f", "file", "up/new/deep", "dangling"):
        refused(daemon.http.get(FILES + path), 403, "outside the sandbox root")
        for query in ("", "?append=true", "?type=directory&parents=true"):
            refused(daemon.http.put(FILES + path + query, content=b"x"), 403)
    for path in ("..%2Foutside%2Ff", "up/f", "abs/f"):
        refused(daemon.http.delete(FILES + path), 403)
        for action in ("move", "copy"):
            refused(daemon.http.post(f"{FILES}{path}:{action}?destination=got"), 403)
            refused(daemon.http.post(f"{FILES}ok:{action}?overwrite=true&destination={path}"), 403)
    ok(daemon.http.delete(f"{FILES}?recursive=true"))
    assert sh("ls outside; cat outside/f", scratch) == "f\nsecret\n"


def test_an_absolute_symlink_that_stays_inside_works(daemon, work):
    sh(f"mkdir d; ln -s {work}/d dir; ln -s {work}/d/later file", work)
    ok(daemon.http.put(f"{FILES}dir/sub/f", content=b"1"))
    refused(daemon.http.get(f"{FILES}file"), 404)
    ok(daemon.http.put(f"{FILES}file", content=b"2"))
    assert daemon.http.get(f"{FILES}dir/sub/f").text + daemon.http.get(f"{FILES}file").text == "12"
    assert sh("cat d/sub/f d/later", work) == "12"


def test_a_directory_swapped_for_a_symlink_leads_nowhere(daemon, work, scratch):
    sh(
        "mkdir outside work/d; echo secret >outside/f; echo ok >work/d/f; ln -s ../outside work/e",
        scratch,
    )
    swap = "import ctypes\nwhile True: ctypes.CDLL(None).renameat2(-100, b'd', -100, b'e', 2)"
    statuses = set()
    with background("python", "-c", swap, cwd=work):
        eventually((work / "d").is_symlink)
        for _ in range(300):
            reply = daemon.http.get(f"{FILES}d/f")
            assert "secret" not in reply.text
            statuses |= {
                reply.status_code,
                daemon.http.put(f"{FILES}d/new", content=b"x").status_code,
            }
    assert statuses <= {200, 204, 403} and os.listdir(scratch / "outside") == ["f"]


def test_the_default_root_is_made_on_first_use(jail):
    root, inside = jail
    with serve("--user", "agent", **inside) as daemon:
        assert not (root / "workspace").exists()
        ok(daemon.http.put(f"{FILES}%2Fworkspace/a", content=b"1"))
        assert (root / "workspace/a").stat().st_uid == 1000


def test_health_and_metadata():
    secrets = [
        "TOKEN",
        "my_secret",
        "PASSWORD",
        "PASSWD",
        "CREDS",
        "API_KEY",
        "AUTH",
        "BEARER",
        "PRIVATE",
        "CERT",
    ]
    env = {"BOX_ID": "7", "OTHER": "x"} | {f"BOX_{name}": "hidden" for name in secrets}
    with serve("--metadata-env-prefix", "BOX_", env=env) as daemon:
        assert daemon.get("/v1/metadata") == {"env": {"BOX_ID": "7"}}
        assert daemon.get("/v1/health")["uptime_seconds"] < 60


def test_a_move_that_cannot_look_at_a_file_deletes_nothing(flags, work):
    sh("mkdir d; touch d/sound d/flaky", work)
    fault = ("strace", "-fqq", "-o/dev/null", "-Pflaky", "-einject=statx:error=EIO")
    with mounted(work / "other", "-t", "tmpfs", "other"), serve(*flags, prefix=fault) as daemon:
        reply = daemon.http.post(f"{FILES}d:move", params={"destination": "other/d"})
        refused(reply, 500, "flaky: input/output error")
        assert sh("ls -A d other", work).split() == ["d:", "flaky", "sound", "other:"]

"""The commands as a person meets them."""

import json
import os
import pty
import select
import signal
import subprocess

import httpx
import pytest

from harness import SANDKEEP, background, eventually, free_port, is_listening, run, sandkeep, sh
from harness.crash import dawdling
from harness.daemon import launch
from harness.drive import drive
from harness.overlay import pack
from harness.s3 import BUCKET
from harness.trees import assert_same, read_tree


def inside(image, script, *flags, **options):
    return sandkeep("run", "--image", image, *flags, "--", "sh", "-ec", script, **options)


def failure(*argv, **options):
    done = sandkeep(*argv, check=False, **options)
    assert done.returncode == 1, done
    return done.stderr


def test_the_readmes_first_commands(scratch):
    mounts = sh("cat /proc/self/mountinfo")
    sandkeep("run", "--save", "box.tar", "--", "sh", "-c", "echo hello >/greeting", cwd=scratch)
    assert not os.path.exists("/greeting")
    back = sandkeep("run", "--from", "box.tar", "--", "cat", "/greeting", cwd=scratch)
    assert back.stdout == "hello\n"
    assert sh("cat /proc/self/mountinfo") == mounts


@pytest.mark.parametrize("kind", ["directory", "erofs", "squashfs"])
def test_run_saves_and_brings_back(site, kind):
    tree = site.tree("mkdir d; touch d/f old; rmdir proc sys dev run; chmod 751 .", busybox=True)
    image, archive = tree if kind == "directory" else pack(tree, kind), site.base / "a.tar"
    pristine = read_tree(tree)
    assert inside(image, "/proc/1/exe diff /; stat -c %a /", "--save", archive).stdout == "751\n"
    assert json.loads(sandkeep("inspect", archive, "--json").stdout)["manifest"]["modified"] == 0
    done = inside(image, "rm /old; mv /d /e; echo 1 >/log; exit 3", "--save", archive, check=False)
    assert done.returncode == 3
    inside(image, "echo 2 >>/log", "--from", archive, "--save", archive)
    piped = inside(image, "echo noise; echo 3 >>/log", "--from", archive, "--save", "-", text=False)
    script = "cat /log; ls /e; test ! -e /old -a ! -e /d"
    assert (
        inside(image, script, "--from", "-", input=piped.stdout, text=False).stdout
        == b"1\n2\n3\nf\n"
    )
    assert_same(pristine, tree)
    eventually(lambda: not run("losetup", "-j", image).stdout)


def test_run_passes_on_signals_input_and_the_exit_code(image):
    assert inside(image, "cat", input="typed").stdout == "typed"
    assert inside(image, "kill -SEGV $$", check=False).returncode == 128 + signal.SIGSEGV
    assert "0000000000000000" in inside(image, "grep SigBlk /proc/self/status").stdout
    script = "trap 'exit 7' TERM; setsid sleep 876 & echo ready; while :; do sleep 0.01; done"
    argv = (SANDKEEP, "run", "--image", image, "--", "sh", "-c", script)
    for sent, code in ((signal.SIGTERM, 7), (signal.SIGKILL, -signal.SIGKILL)):
        with background(*argv, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"ready\n"
            process.send_signal(sent)
            assert process.wait(10) == code
        eventually(lambda: run("pgrep", "-fx", "sleep 876", check=False).returncode == 1)


def test_a_signal_before_the_command_starts_is_no_success(site, image):
    argv = (SANDKEEP, "run", "--image", image, "--port", 0, "--store", site.base / "store")
    with background(*dawdling("listen", "3s"), *argv, "--", "true") as process:
        eventually(lambda: run("pgrep", "-f", "^sandkeep serve", check=False).stdout)
        os.kill(int(run("pgrep", "-P", process.pid).stdout), signal.SIGTERM)
        assert process.wait(30) == 128 + signal.SIGTERM


def on_terminal(argv, *dialogue):
    """Types each answer once its prompt has appeared. Returns all that was shown."""
    ours, theirs = pty.openpty()
    shown, streams = b"", {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with background("setsid", "-wc", *argv, env=os.environ | {"TERM": "xterm"}, **streams):
        for prompt, answer in dialogue:
            start = len(shown)
            while prompt.encode() not in shown[start:]:
                assert select.select([ours], [], [], 20)[0], shown
                shown += os.read(ours, 4096)
            os.write(ours, answer.encode())
    os.close(ours)
    os.close(theirs)
    return shown.decode()


def test_run_gives_a_shell_the_terminal_and_takes_it_back(image):
    script = f'{SANDKEEP} run --image {image}; echo "code $?"; read word; echo "got $word"'
    shown = on_terminal(
        ["sh", "-c", script],
        # No shell may be left between the answer and the wait: it could swallow the Ctrl-C.
        ("# ", "echo $((6*7)) | cat - /dev/tty\n"),
        ("42", "\x03"),
        ("# ", "exit 5\n"),
        ("code 5", "back\n"),
        ("got back", ""),
    )
    assert "job control" not in shown and "process group" not in shown


def test_run_leaves_the_terminal_to_the_rest_of_its_pipeline(image):
    pager = """{ read line; echo "$line?"; read word </dev/tty; echo "got $word"; }"""
    script = f"{SANDKEEP} run --image {image} -- sh -c 'echo more; exec yes' | {pager}"
    assert "got q" in on_terminal(["sh", "-c", script], ("more?", "q\n"), ("got q", ""))


def test_under_nohup_a_hang_up_ends_nothing(site, image):
    argv = ("run", "--image", image, "--port", 0, "--no-auth", "--store", site.base / "store")
    with (
        launch("nohup", SANDKEEP, *argv) as daemon,
        drive(site.base / "store", site.base / "drive", prefix=["nohup"]) as mount,
    ):
        for process in (daemon.process, mount.server):
            process.send_signal(signal.SIGHUP)
        assert daemon.sh("sleep 0.3; echo alive") == "alive\n"
        assert os.path.ismount(mount.path) and daemon.process.poll() is None


def test_every_user_can_resolve_names_whatever_the_umask(site):
    image = site.tree("touch etc/hosts", busybox=True)
    assert inside(image, "stat -c %a /etc/hosts", umask=0o077).stdout == "644\n"


def test_a_terminal_shows_progress(site):
    sandbox = site.overlay(site.tree())
    sandbox.sh("head -c 8M /dev/zero >data")
    script = f"stty cols 80; {SANDKEEP} export {sandbox.root} - | (sleep 1; cat >/dev/null)"
    assert "/8.0" in on_terminal(["sh", "-c", script], ("Saving", ""), ("saved -", ""))
    assert "Saving" not in sandkeep("export", sandbox.root, "/dev/null").stderr


def test_a_command_that_cannot_start_leaves_the_archive(site, image):
    archive = site.base / "a.tar"
    archive.write_text("precious")
    done = sandkeep("run", "--image", image, "--save", archive, "--", "no-such", check=False)
    assert (done.returncode, archive.read_text()) == (127, "precious")
    assert "cannot run no-such" in done.stderr


def test_work_that_cannot_be_saved_is_refused_first_or_put_aside(site, image):
    done = inside(image, "echo ran", "--save", site.base / "missing/a.tar", check=False)
    assert done.stdout == "" and "missing/a.tar" in done.stderr
    flags, env = (
        ("--save", site.tmpfs("size=64k") / "a.tar"),
        os.environ | {"TMPDIR": str(site.base)},
    )
    done = inside(image, "seq 99999 >/work", *flags, env=env, check=False)
    [rescue] = site.base.glob("sandkeep-rescue-*")
    assert done.returncode == 1 and "disk is full" in done.stderr and str(rescue) in done.stderr
    assert inside(image, "tail -1 /work", "--from", rescue).stdout == "99999\n"


def test_a_state_folder_keeps_the_sandbox(site, image):
    state, archive = site.base / "state", site.base / "a.tar"
    inside(image, "seq 500000 >/data", "--save", archive)
    cut = archive.read_bytes()[:2_000_000]
    inside(image, "", "--state", state, "--from", "-", input=cut, text=False, check=False)
    assert "did not finish" in failure("run", "--image", image, "--state", state)
    inside(image, "mv /app /moved", "--state", state, "--from", archive)
    assert (
        inside(image, "tail -1 /data; cat /moved/config", "--state", state).stdout
        == "500000\none\n"
    )
    assert state.stat().st_mode & 0o777 == 0o700
    assert "already holds" in failure("run", "--image", image, "--state", state, "--from", archive)
    assert "wrong image" in failure("run", "--image", pack(site.tree()), "--state", state)
    assert "neither empty" in failure("run", "--image", image, "--state", site.tree())
    with site.run(image, "--state", state):
        assert "another sandbox is running" in failure("run", "--image", image, "--state", state)
    # As a sandbox that was killed holds it, until it is torn down.
    with background("flock", state, "sh", "-c", "echo; sleep 0.5", stdout=subprocess.PIPE) as held:
        held.stdout.readline()
        assert inside(image, "cat /moved/config", "--state", state).stdout == "one\n"


def test_run_listens_only_when_asked_and_makes_a_token(site, image):
    port = free_port()
    argv = ("run", "--image", image, "--port", port, "--store", site.base / "store")
    with background(SANDKEEP, *argv, stderr=subprocess.PIPE, text=True) as process:
        token = process.stderr.readline().removeprefix("API token: ").strip()
        eventually(lambda: is_listening(port))
        assert sh(f"ss -Hltn 'sport = {port}'").split()[3] == f"127.0.0.1:{port}"
        url, request = (
            f"http://127.0.0.1:{port}/process",
            {"command": "env", "waitForCompletion": True},
        )
        assert httpx.post(url, json=request).status_code == 401
        reply = httpx.post(url, json=request, headers={"Authorization": f"Bearer {token}"})
        assert "PATH=" in reply.json()["stdout"] and token not in reply.text
        assert "Address already in use" in failure(*argv, "--", "echo", "ran")
        process.terminate()
        assert process.wait(20) == 0


def test_the_command_inherits_no_credentials(image, s3):
    env = s3.env | {"BL_ARCHIVE_IMPORT_URL": "http://127.0.0.1:1/a?secret"}
    shown = inside(image, "env; cat /proc/1/environ /proc/1/cmdline", env=env).stdout
    assert "PATH=" in shown and "secret" not in shown


def test_run_saves_and_relaunches_processes(site, image):
    archive = site.base / "a.tar"
    with site.run(image, "--save", archive) as first:
        first.daemon.start(
            "echo $WORD >>log; sleep 99", name="w", workingDir="/app", env={"WORD": "up"}
        )
        eventually(lambda: first.daemon.run("cat /app/log")["stdout"])
    # A run without the API starts nothing, and forgets nothing.
    assert inside(image, "cat /app/log", "--from", archive, "--save", archive).stdout == "up\n"
    with site.run(image, "--from", archive) as second:
        assert second.daemon.get("/process/w")["status"] == "running"
        eventually(lambda: second.daemon.sh("cat /app/log") == "up\nup\n")


def test_diff_and_inspect_describe_the_changes(site):
    sandbox, archive = site.overlay(site.tree("mkdir d; touch d/old")), site.base / "a.tar"
    sandbox.sh("rm d/old; echo hi >d/$'\\e[2J\\n'; ln -s there d/link; touch d/skipped")
    listed = sandkeep("diff", sandbox.root, "--exclude", "/d/skipped/").stdout
    assert listed == "M d\nA d/\\u{1b}[2J\\n\nA d/link\nD d/old\n"
    saved = json.loads(sandkeep("export", sandbox.root, archive, "--json").stdout)
    assert saved["size"] == archive.stat().st_size
    assert "3 added, 1 modified, 1 deleted" in sandkeep("inspect", archive).stdout
    assert "d/link -> there" in sandkeep("inspect", archive, "--list").stdout
    for source in (archive, "-"):
        flags = ("--list", "--verify", "--json")
        done = sandkeep("inspect", source, *flags, input=archive.read_bytes(), text=False)
        report = json.loads(done.stdout)
        assert (report["id"], report["size"], report["verified"]) == (
            saved["id"],
            saved["size"],
            True,
        )
        assert {entry["path"]: entry["type"] for entry in report["entries"]}["d/old"] == "deleted"


def test_an_archive_in_the_root_is_left_out_of_itself(site):
    sandbox = site.overlay(site.tree())
    for _ in range(2):
        sandkeep("export", sandbox.root, sandbox.root / "self.tar")
    assert "self.tar" not in sandkeep("inspect", sandbox.root / "self.tar", "--list").stdout


def test_an_exclusion_holds_through_symlinks(site):
    sandbox = site.overlay(site.tree("mkdir -p data/home; ln -s /data/home home"))
    sandbox.sh("mkdir data/home/me; echo secret | tee data/home/me/key >data/home/me/notes")
    archive, target = site.base / "a.tar", site.overlay(sandbox.lower)
    sandkeep("export", sandbox.root, archive, "--exclude", "/home/me/key")
    sandkeep("restore", archive, target.root)
    assert os.listdir(target.root / "data/home/me") == ["notes"]
    target.sh("rm -r data/home/me")
    sandkeep("restore", archive, target.root, "--exclude", "home/me/notes")
    assert os.listdir(target.root / "data/home/me") == []


def test_a_file_is_restored_under_those_of_its_names_that_are_not_excluded(site):
    sandbox, archive = site.overlay(site.tree()), site.base / "a.tar"
    sandbox.sh("mkdir cache project; seq 300000 >cache/f; ln cache/f project/g; ln cache/f z")
    sandkeep("export", sandbox.root, archive)
    target = site.overlay(sandbox.lower)
    sandkeep("restore", archive, target.root, "--exclude", "cache")
    assert (
        target.sh("ls; stat -c %h z; test z -ef project/g").split()
        == "project untouched z 2".split()
    )
    assert (target.root / "z").read_text() == (sandbox.root / "z").read_text()


def test_run_has_the_directories_of_the_images_run(site):
    layout = "mkdir -p run/db/deep; mkdir -m 1777 run/lock; chown 7:8 run/db; touch run/db/pid"
    shown = inside(
        site.tree(layout, busybox=True), "ls /run/db; stat -c %a/%u/%g /run/lock /run/db"
    )
    assert shown.stdout.split() == ["deep", "1777/0/0", "755/7/8"]


def test_errors_say_what_to_do(site):
    image, archive = site.tree("seq 9 >file"), site.base / "a.tar"
    sandbox = site.overlay(image)
    assert "give --image" in failure("diff", image)
    assert "is not the image under" in failure("diff", sandbox.root, "--image", site.directory("x"))
    assert "is not an image" in failure("diff", sandbox.root, "--image", image / "file")
    assert "is a directory" in failure("export", sandbox.root, site.base)
    assert "No such file" in failure("restore", archive, sandbox.root)
    assert "s3://BUCKET/KEY" in failure("export", sandbox.root, "s3://bucket")
    assert "only to a presigned" in failure("export", sandbox.root, archive, "--header", "a: b")
    assert "secret" not in failure("export", sandbox.root, "ftp://127.0.0.1/a?secret")

    sandbox.sh("head -c 3M /dev/urandom >large")
    sandkeep("export", sandbox.root, archive)
    storage = site.tmpfs("size=1m")
    target = site.overlay(image, storage=storage)
    assert "large: No space left" in failure("restore", archive, target.root)
    run("mount", "-o", "remount,size=9m", storage)
    sandkeep("restore", archive, target.root)
    assert_same(sandbox.root, target.root)

    run("install", SANDKEEP, site.base / "sandkeep")
    for argv in (["diff", sandbox.root], ["run", "--", "true"], ["restore", archive, target.root]):
        assert "sudo" in run(site.base / "sandkeep", *argv, user=1000, check=False).stderr


def test_a_hidden_image_that_is_nowhere_is_not_guessed(site):
    sandbox, decoy = site.overlay(pack(site.tree("touch a")), hidden=True), pack(site.tree())
    sandbox.prefix = site.overlay(decoy, hidden=True).prefix
    assert "name it with --image" in sandbox.sandkeep("diff", sandbox.root, check=False).stderr
    assert sandkeep("diff", sandbox.root, "--image", sandbox.device).stdout == ""


@pytest.mark.parametrize("flags", [(), ("--lazy",)])
def test_a_restored_sandbox_can_be_saved_before_anything_has_looked_at_it(site, image, flags):
    source, archives = site.overlay(image), [site.base / "a.tar", site.base / "b.tar"]
    source.sh("cd app/old; echo linked >a; ln a b")
    sandkeep("export", source.root, archives[0])
    argv = ("run", "--image", image, *flags, "--from", archives[0], "--save", archives[1])
    sandkeep(*argv, "--", "true", env=os.environ | {"TMPDIR": str(site.base)})
    sandkeep("restore", archives[1], (target := site.overlay(image)).root)
    assert_same(source.root, target.root)


def test_run_takes_a_command_without_the_two_dashes(image):
    assert sandkeep("run", "--image", image, "echo", "-n", "--save", "a").stdout == "--save a"


def test_a_signal_still_saves_after_a_host_name_was_resolved(site, image, s3):
    env = s3.env | {"AWS_ENDPOINT_URL": f"http://localhost:{s3.port}"}
    parent, archive = f"s3://{BUCKET}/{s3.new_key()}", site.base / "a.tar"
    inside(image, "touch /one", "--save", parent, env=env)
    flags = ("--image", image, "--parent", parent, "--save", archive)
    argv = (SANDKEEP, "run", *flags, "sh", "-c", "touch /two; echo up; exec sleep 60")
    with background(*argv, env=env, stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"up\n"
        running.terminate()
        assert running.wait(30) == 128 + signal.SIGTERM
    assert "two" in run("tar", "-tf", archive).stdout.split()

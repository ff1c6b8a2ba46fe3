"""`/terminal`, in a browser and over its WebSocket."""

import re
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosedOK, InvalidStatus

from harness import eventually
from harness.daemon import ok, serve
from harness.terminal import terminal


def shell_of(tty):
    tty.enter("echo pid=$$ $((6*7))done", " 42done")
    return Path("/proc", re.findall(r"pid=(\d+)", tty.screen)[-1])


def test_the_page_runs_a_shell_and_finds_it_again(page, token_flags, work):
    def enter(line, expected):
        page.keyboard.type(line + "\n")
        expect(screen).to_contain_text(expected)

    with serve(*token_flags, token="secret", cwd=work) as daemon:
        assert httpx.get(f"{daemon.url}/terminal?token=wrong").status_code == 401
        assert httpx.get(f"{daemon.url}/process?token=secret").status_code == 401
        page.goto(f"{daemon.url}/terminal?token=secret&shell=/bin/sh")
        screen = page.locator(".xterm-rows")
        expect(screen).to_contain_text("#")
        enter("kept=$((6*7)); echo '<b>'$kept'</b>' | tee made", "<b>42</b>")
        assert (work / "made").read_text() == "<b>42</b>\n"

        page.set_viewport_size({"width": 600, "height": 300})
        rows = screen.locator("> div")
        eventually(lambda: rows.count() < 25)
        enter("echo rows=$(stty size)", f"rows={rows.count()} ")

        page.reload()
        expect(screen).to_contain_text("<b>42</b>")
        enter("echo still $kept", "still 42")
        page.keyboard.type("exit\n")
        expect(page.get_by_role("status")).to_contain_text("The shell has ended")
        page.keyboard.press("Enter")
        expect(screen).not_to_contain_text("still 42")
        expect(screen).to_contain_text("#")
        enter("echo ${kept-gone}$((1+1))", "gone2")


def test_clients_with_one_id_share_a_shell(daemon, work):
    (work / "sub").mkdir()
    with terminal(daemon, cols=100, rows=30, workingDir="sub") as first:
        first.enter("echo $(stty size) $TERM $PWD", f"30 100 xterm-256color {work}/sub")
        with terminal(daemon) as second, terminal(daemon, sessionId="other") as other:
            second.send(type="resize", cols=50, rows=10)
            second.enter("echo size $(stty size)", "size 10 50")
            first.expect("size 10 50")
            assert shell_of(first) == shell_of(second) != shell_of(other)
        first.enter("echo $((1+1))waits >said; exec cat said -", "2waits")
        first.send(type="input", data="\x03")
        with pytest.raises(ConnectionClosedOK):
            first.expect("never")


def test_much_output_arrives_whole_and_its_end_is_replayed(daemon):
    with terminal(daemon) as tty:
        tty.enter("yes é€ | head -n 100000; echo $((1+1))end", "2end")
        assert tty.screen.count("é€\r\n") == 100000
    with terminal(daemon) as tty:
        tty.expect("2end")
        assert 99 << 10 < len(tty.screen.encode()) < 101 << 10 and "\ufffd" not in tty.screen


def test_a_session_ends_only_once_nobody_is_attached(flags):
    with serve(*flags, "--terminal-idle-timeout", "100ms") as daemon:
        with terminal(daemon) as tty:
            shell = shell_of(tty)
            tty.enter("sleep 0.3; echo $((1+1))alive", "2alive")
        eventually(lambda: not shell.exists())


def test_bad_requests_name_their_cause(daemon):
    for query in ({"shell": "/missing"}, {"workingDir": "/missing"}):
        with terminal(daemon, **query) as tty:
            message = tty.receive()
            assert message["type"] == "error" and "/missing" in message["data"]
    for status, options in ((400, {"cols": 0}), (403, {"origin": "http://other.example"})):
        with pytest.raises(InvalidStatus, match=str(status)), terminal(daemon, **options):
            pass
    with terminal(daemon) as tty:
        tty.expect("#")
        tty.send(type="dance")
        assert "invalid message" in tty.receive()["data"]
        assert shell_of(tty).exists()


def test_the_shell_is_the_workload_users(flags, work):
    with serve(*flags, "--user", "nobody", cwd=work) as daemon, terminal(daemon) as tty:
        tty.enter("id -un", "nobody")


def test_a_freeze_ends_terminals_and_admits_none(site, image, s3):
    with site.run(image) as box:
        with terminal(box.daemon) as tty:
            tty.enter("exec 3>/held; echo $((1+1))open", "2open")
            # Longer than the client waits: an idle shell must not use it up.
            request = {"url": s3.put_url(s3.new_key()), "stopTimeoutSeconds": 600}
            ok(box.daemon.http.post("/archive/export", json=request))
            with pytest.raises(ConnectionClosedOK):
                tty.expect("never")
        assert box.daemon.get("/archive/status")["readOnlyRoot"]
        with terminal(box.daemon) as tty:
            assert "sandbox is quiesced" in tty.receive()["data"]


def test_input_that_is_never_read_is_dropped_with_an_error(daemon):
    with terminal(daemon) as tty:
        tty.enter("stty raw -echo; echo $((1+1))deaf; exec sleep 900", "2deaf")
        tty.send(type="input", data="x" * 200_000)
        while (message := tty.receive())["type"] == "output":
            pass
        assert "takes no input" in message["data"]


def test_backspace_erases_a_whole_character(daemon):
    with terminal(daemon) as tty:
        tty.enter("printf %s aé\x7fb | od -An -tx1; echo $((6*7))done", "42done")
        assert "61 62" in tty.screen

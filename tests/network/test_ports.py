"""Listing ports, monitoring them, and reaching them through the daemon."""

import asyncio
import json
import socket
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve as serve_websocket

from harness import eventually, free_port
from harness.daemon import ok, refused, serve
from harness.sdk import sandbox_at
from harness.web import listener

TOKEN = "port-token"


@pytest.fixture
def daemon():
    with serve() as daemon:
        yield daemon


def httpd(port):
    return f"busybox httpd -f -p 127.0.0.1:{port} -h /run"


def test_the_ports_of_a_process_and_its_descendants(daemon):
    tcp, udp, other = free_port(), free_port(), free_port()
    bind = f"import socket, time; s = socket.socket(type=2); s.bind(('127.0.0.1', {udp}))"
    pid = daemon.start(f'(setsid {httpd(tcp)} &); {sys.executable} -c "{bind}; time.sleep(99)"')[
        "pid"
    ]
    daemon.start(httpd(other))
    route = f"/network/process/{pid}/ports"
    reply = eventually(lambda: len((it := daemon.get(route))["ports"]) == 2 and it)
    ports = {
        it["localPort"]: (it["protocol"], it["state"], it["localAddr"]) for it in reply["ports"]
    }
    assert ports == {tcp: ("tcp", "LISTEN", "127.0.0.1"), udp: ("udp", "UNCONN", "127.0.0.1")}
    assert reply["pid"] == int(pid) and "busybox" in {it["processName"] for it in reply["ports"]}
    with socket.create_connection(("127.0.0.1", tcp)) as client:
        seen = ("ESTAB", client.getsockname()[1])
        eventually(
            lambda: seen in [(it["state"], it["remotePort"]) for it in daemon.get(route)["ports"]]
        )
    ok(daemon.http.delete(f"/process/{pid}/kill"))
    eventually(lambda: daemon.get(route)["ports"] == [])
    refused(daemon.http.get("/network/process/web/ports"), 400)
    refused(daemon.http.get("/network/process/4000000/ports"), 422, "not found")


def test_a_tokenless_caller_sees_no_more_than_the_workload_user():
    with serve("--user", "nobody") as daemon:
        assert daemon.get(f"/network/process/{daemon.process.pid}/ports")["ports"] == []
        pid = daemon.start(httpd(free_port()), workingDir="/")["pid"]
        eventually(lambda: daemon.get(f"/network/process/{pid}/ports")["ports"])
        refused(daemon.http.put("/network/tunnel/config", json={"config": "e30="}), 403, "token")
        refused(daemon.http.delete("/network/tunnel"), 403, "token")


def test_a_monitor_calls_back_once_for_each_port(daemon):
    ports = [free_port() for _ in range(3)]
    script = "; ".join(f"read line; ({httpd(port)} &)" for port in ports)
    pid = int(daemon.start(f"{script}; sleep 99", stdin=True)["pid"])
    route = f"/network/process/{pid}/monitor"
    with listener() as callback:
        # The first call fails, and is made again.
        callback.answer = lambda call: (500 if len(callback.calls) == 1 else 200, {})
        for _ in range(2):
            assert (
                "started" in ok(daemon.http.post(route, json={"callback": callback.url}))["message"]
            )
        for calls in (2, 3):
            ok(daemon.http.post(f"/process/{pid}/stdin", content="\n"))
            eventually(lambda calls=calls: len(callback.calls) == calls)
        assert "stopped" in ok(daemon.http.delete(route))["message"]
        ok(daemon.http.post(f"/process/{pid}/stdin", content="\n"))
        time.sleep(1.2)
        expected = [{"pid": pid, "port": port} for port in (ports[0], ports[0], ports[1])]
        assert [call.json for call in callback.calls] == expected
    refused(daemon.http.post(route, json={"callback": "file:///callback"}), 400, "http://")
    refused(
        daemon.http.post(route, json={"callback": "http://host.invalid/"}), 400, "--allow-callback"
    )


@contextmanager
def echo_server(host="127.0.0.1"):
    """Tells what it was asked. `/stream` sends a second line only once `proceed` is set."""
    proceed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(302 if self.path == "/old" else 207)
            self.send_header("Location", self.headers.get("Redirect-To", "/new?a=b"))
            self.send_header("Cache-Control", "max-age=9")
            self.end_headers()
            headers = {name.lower(): value for name, value in self.headers.items()}
            asked = {
                "method": self.command,
                "path": self.path,
                "headers": headers,
                "size": len(body),
            }
            self.wfile.write(json.dumps(asked).encode() + b"\n")
            if self.path == "/stream" and proceed.wait(20):
                self.wfile.write(b"second\n")

        do_GET = do_PUT = do_OPTIONS = do_PATCH = reply

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Server((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"/port/{server.server_address[1]}", proceed
        finally:
            server.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_proxy_passes_requests_on_as_they_are(daemon, host):
    with echo_server(host) as (prefix, proceed):
        for method, asked, seen in [
            ("GET", "", "/"),
            ("OPTIONS", "?q=1", "/?q=1"),
            ("PATCH", "/filesystem//a%2Fb?x=%20", "/filesystem//a%2Fb?x=%20"),
        ]:
            reply = daemon.http.request(
                method, prefix + asked, headers={"Authorization": "the app's"}
            )
            assert (reply.status_code, reply.json()["method"], reply.json()["path"]) == (
                207,
                method,
                seen,
            )
            assert reply.json()["headers"]["authorization"] == "the app's"
        assert reply.headers["cache-control"] == "max-age=9"
        # Its pages must not pass for the tokenless daemon's own.
        assert reply.headers["content-security-policy"].startswith("sandbox ")
        assert daemon.http.put(f"{prefix}/up", content=bytes(30 << 20)).json()["size"] == 30 << 20
        assert daemon.http.get(f"{prefix}/old").headers["location"] == f"{prefix}/new?a=b"
        for target, seen in [
            (f"{prefix}/new", f"{prefix}/new"),
            (f"{prefix}0", f"{prefix * 2}0"),
            (f"{daemon.url}/login", f"{prefix}/login"),
            (f"http://localhost:{prefix.split('/')[2]}/login", f"{prefix}/login"),
            ("https://elsewhere.invalid/login",) * 2,
        ]:
            reply = daemon.http.get(f"{prefix}/old", headers={"Redirect-To": target})
            assert reply.headers["location"] == seen
        with daemon.http.stream("GET", f"{prefix}/stream") as reply:
            lines = reply.iter_lines()
            assert "stream" in next(lines)
            proceed.set()
            assert next(lines) == "second"
    refused(daemon.http.get(prefix), 502, "nothing accepts connections")
    for bad in ("0", "65536", "web", "80@host.invalid"):
        refused(daemon.http.get(f"/port/{bad}/"), 400, "1 to 65535")


def test_the_proxy_reuses_a_connection_only_for_what_it_can_repeat(daemon):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        """Hangs up on the second request of each connection, as if it had just timed out."""

        protocol_version, has_answered = "HTTP/1.1", False

        def reply(self):
            requests.append((self.command, self.has_answered))
            self.close_connection = self.has_answered
            if not self.has_answered:
                self.has_answered = True
                self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")

        do_GET = do_POST = reply

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for method in ["GET", "POST"] * 20:
            ok(daemon.http.request(method, f"/port/{server.server_address[1]}/"))
        server.shutdown()
    assert ("GET", True) in requests
    assert [it for it in requests if it[0] == "POST"] == [("POST", False)] * 20


def test_the_proxy_needs_the_token_and_keeps_it(scratch):
    (scratch / "token").write_text(TOKEN)
    with (
        serve("--auth-token-file", scratch / "token", token=TOKEN) as daemon,
        echo_server() as (prefix, _),
    ):
        refused(daemon.http.get(prefix, headers={"Authorization": "wrong"}), 401)
        box = sandbox_at(daemon.url, headers={"Authorization": f"Bearer {TOKEN}"})
        reply = asyncio.run(box.fetch(int(prefix.split("/")[-1]), "/hello"))
        assert reply.json()["path"] == "/hello"
        assert TOKEN not in reply.text and "dummy" not in reply.text


def test_the_proxy_carries_websockets(daemon):
    def echo(socket):
        assert socket.request.headers["Origin"] == f"http://{socket.request.headers['Host']}"
        for message in socket:
            socket.send(message[::-1])

    with serve_websocket(echo, "127.0.0.1", 0, subprotocols=["kernel"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{daemon.port}/port/{server.socket.getsockname()[1]}/channels"
        with connect(url, subprotocols=["kernel"], origin=daemon.url) as client:
            assert client.subprotocol == "kernel"
            for message in ("text", bytes(range(256)) * 2000):
                client.send(message)
                assert client.recv(10) == message[::-1]

"""Real traffic through the tunnel, to wireguard-go in another network namespace.

That namespace is also the sandbox's gateway, and has a server that tells who is calling.
"""

import base64
import ctypes
import json
import os
import socket
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

from harness import SANDKEEP, background, eventually, mounted, run, sh
from harness.daemon import ok, refused, serve

LIBC = ctypes.CDLL(None)
FAR, INSIDE, OUTSIDE = "203.0.113.1", "10.77.0.2", "198.51.100.2"
WHO = f"curl -sf -m 2 http://{FAR}:8000/cgi-bin/who"


def keypair():
    private = run("wg", "genkey").stdout.strip()
    return private, run("wg", "pubkey", input=private).stdout.strip()


def encode(config):
    """As `base64` prints it, in lines."""
    return base64.encodebytes(json.dumps(config).encode() + b"\r\n").decode()


def wireguard_listens():
    """Not asked of `wg`, which deletes a socket that is bound but does not listen yet."""
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex("/run/wireguard/far0.sock") == 0


@dataclass
class Network:
    sandbox: tuple
    gateway: tuple
    config: dict
    state: object

    def routes(self):
        script = "ip rule; ip -6 rule; ip -4 route show table all; ip -br link | cut -d' ' -f1"
        return run(*self.sandbox, "sh", "-c", script).stdout

    def seen_as(self):
        """The address that the far server sees the sandbox at."""
        return run(*self.sandbox, *WHO.split(), check=False).stdout.strip()

    def trust(self, public_key, address=INSIDE):
        run(*self.gateway, "wg", "set", "far0", "peer", public_key, "allowed-ips", address)

    @contextmanager
    def serve(self, *flags, **env):
        """This thread moves to the sandbox's network, to reach the daemon on its loopback."""
        with open("/proc/thread-self/ns/net") as home, open(self.sandbox[1].split("=")[1]) as away:
            assert LIBC.setns(away.fileno(), 0) == 0
            try:
                with serve("--runtime-dir", self.state, *flags, env=env) as daemon:
                    yield daemon
            finally:
                assert LIBC.setns(home.fileno(), 0) == 0


@pytest.fixture
def network(scratch):
    with ExitStack() as stack:

        def host():
            holder = stack.enter_context(background("unshare", "--net", "sleep", 600))
            namespace = f"/proc/{holder.pid}/ns/net"
            eventually(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
            run("nsenter", f"--net={namespace}", "ip", "link", "set", "lo", "up")
            return ("nsenter", f"--net={namespace}"), holder.pid

        (sandbox, _), (gateway, gateway_pid) = host(), host()
        (ours, our_public), (theirs, their_public) = keypair(), keypair()
        (scratch / "key").write_text(theirs)
        (scratch / "cgi-bin").mkdir()
        (scratch / "cgi-bin/who").write_text("#!/bin/sh\necho; echo $REMOTE_ADDR\n")
        sh("chmod +x cgi-bin/who; head -c 3M /dev/urandom >blob", scratch)
        script = f"""ip link add eth0 type veth peer eth0 netns {gateway_pid}
            ip address add {OUTSIDE}/24 dev eth0; ip link set eth0 up
            ip route add default via 198.51.100.1"""
        run(*sandbox, "sh", "-ec", script)
        stack.enter_context(background(*gateway, "wireguard-go", "-f", "far0"))
        eventually(wireguard_listens)
        script = f"""ip address add 198.51.100.1/24 dev eth0; ip link set eth0 up
            ip address add {FAR} dev lo; ip address add 203.0.113.2 dev lo
            wg set far0 listen-port 4500 private-key {scratch}/key
            ip address add 10.77.0.1/24 dev far0; ip link set far0 up"""
        run(*gateway, "sh", "-ec", script)
        stack.enter_context(
            background(*gateway, "busybox", "httpd", "-f", "-p", f"{FAR}:8000", "-h", scratch)
        )
        config = {
            "local_ip": f"{INSIDE}/32",
            "peer_endpoint": "203.0.113.2:4500",
            "route_all": True,
        }
        config |= {"private_key": ours, "peer_public_key": their_public}
        network = Network(sandbox, gateway, config, scratch / "state")
        network.trust(our_public)
        eventually(lambda: network.seen_as() == OUTSIDE)
        yield network


def configure(daemon, config):
    return daemon.http.put("/network/tunnel/config", json={"config": encode(config)})


def test_configure_replace_and_disconnect(network, scratch):
    before = network.routes()
    with network.serve() as daemon:
        refused(daemon.http.delete("/network/tunnel"), 400, "no tunnel")
        assert "updated" in ok(configure(daemon, network.config))["message"]
        assert daemon.sh(WHO).strip() == INSIDE
        daemon.sh(f"curl -sf -m 20 http://{FAR}:8000/blob | cmp - {scratch}/blob")

        # What comes in by the old way, from beyond the link, is still answered.
        daemon.start(f"busybox httpd -f -p {OUTSIDE}:8001 -h {scratch}")
        inbound = ("curl", "-sf", "-m", 3, "--interface", FAR, f"http://{OUTSIDE}:8001/cgi-bin/who")
        eventually(lambda: run(*network.gateway, *inbound, check=False).stdout.strip() == FAR)

        private, public = keypair()
        network.trust(public, "10.77.0.3")
        other = network.config | {
            "private_key": private,
            "local_ip": "10.77.0.3/32",
            "route_all": False,
        }
        ok(
            configure(
                daemon,
                other | {"allowed_ips": ["203.0.113.0/24"], "interface_name": "other", "mtu": 1300},
            )
        )
        assert network.seen_as() == "10.77.0.3" and "wg0" not in network.routes()
        ok(configure(daemon, other))
        assert network.seen_as() == OUTSIDE

        assert "disconnected" in ok(daemon.http.delete("/network/tunnel"))["message"]
        assert network.routes() == before and network.seen_as() == OUTSIDE


def test_a_bad_configuration_leaves_the_tunnel_and_shows_no_key(network):
    good, key = network.config, network.config["private_key"]
    with network.serve() as daemon, socket.socket(type=socket.SOCK_DGRAM) as taken:
        ok(configure(daemon, good))
        taken.bind(("127.0.0.1", 4000))
        replies = [
            daemon.http.put("/network/tunnel/config", json=body) for body in ({}, {"config": [key]})
        ]
        for reply in replies:
            refused(reply, 400, "config is required")
        replies.append(daemon.http.put("/network/tunnel/config", json={"config": key}))
        refused(replies[-1], 422, "invalid tunnel config")
        for change, status, cause in [
            ({"private_key": key[:20]}, 422, "private_key must be"),
            ({"peer_public_key": None}, 422, "peer_public_key is required"),
            ({"mtu": key}, 422, "mtu must be"),
            ({"mtu": 67}, 422, "mtu must be"),
            ({"local_ip": INSIDE}, 422, "local_ip must be"),
            ({"peer_endpoint": key}, 422, "peer_endpoint must be"),
            ({"allowed_ips": [key]}, 422, "allowed_ips must be"),
            ({"interface_name": "eth0"}, 500, "another interface is called eth0"),
            ({"listen_port": 4000}, 500, "UDP port 4000"),
            # Only the kernel refuses this one, once the old tunnel is down.
            ({"local_ip": "fd00::2/64", "mtu": 600}, 500, "failed to apply tunnel config"),
        ]:
            replies.append(configure(daemon, good | change))
            refused(replies[-1], status, cause)
            assert eventually(network.seen_as, 20) == INSIDE, change
        assert key[:20] not in daemon.log + "".join(reply.text for reply in replies)


def test_the_tunnel_of_the_boot_survives_a_crash_and_leaks_nothing(network, scratch):
    before, env = network.routes(), {"BL_NETWORKING_CONFIG": encode(network.config)}
    with network.serve("-c", f"{WHO} >{scratch}/first", **env) as daemon:
        assert eventually(lambda: daemon.run(f"cat {scratch}/first")["stdout"]).strip() == INSIDE
        assert "BL_NETWORKING_CONFIG" not in daemon.sh("env")
        daemon.crash()
        assert network.seen_as() == ""
    with network.serve(**env) as daemon:
        assert eventually(network.seen_as, 20) == INSIDE
    assert network.routes() == before
    broken = os.environ | {"BL_NETWORKING_CONFIG": "e30="}
    failed = run(*network.sandbox, SANDKEEP, "--port", 0, env=broken, check=False)
    assert failed.returncode == 1 and "local_ip is required" in failed.stderr


def test_a_sandbox_that_shares_its_hosts_network_gets_no_tunnel(site, network):
    with site.run(site.tree(busybox=True)) as sandbox:
        refused(configure(sandbox.daemon, network.config), 500, "shares its host's network")


def test_a_boot_tunnel_that_failed_is_tried_again_at_the_next_start(network):
    env = os.environ | {"BL_NETWORKING_CONFIG": encode(network.config)}
    unable = (*network.sandbox, "setpriv", "--bounding-set=-net_admin", SANDKEEP)
    for _ in range(2):
        flags = ("--port", 0, "--runtime-dir", network.state)
        failed = run(*unable, *flags, env=env, check=False, timeout=20)
        assert failed.returncode == 1 and "CAP_NET_ADMIN" in failed.stderr


def test_a_full_runtime_directory_leaves_the_tunnel(network):
    with (
        mounted(network.state, "-t", "tmpfs", "-o", "size=4m,mode=700", "state"),
        network.serve(BL_NETWORKING_CONFIG=encode(network.config)) as daemon,
    ):
        run("dd", "if=/dev/zero", f"of={network.state}/filler", check=False)
        refused(configure(daemon, network.config | {"mtu": 1300}), 500, "No space")
        assert eventually(network.seen_as, 20) == INSIDE
        ok(daemon.http.delete("/network/tunnel"))
        assert network.seen_as() == OUTSIDE
        (network.state / "filler").unlink()

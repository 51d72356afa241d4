"""A network of the test's own: a bridge, hosts on it, and a name server. Needs root.

The namespaces have no names and no way out, and go with the processes that are in them.
"""

import ctypes
import ipaddress
import os
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

SUBNETS = {4: ipaddress.ip_network("10.244.0.0/24"), 6: ipaddress.ip_network("fd00:244::/64")}
NO_SUCH_NAME, SERVER_FAILURE = 3, 2

_CLONE_NEWNET = 0x40000000


def run(command, *before):
    subprocess.run([*before, *command.split()], check=True)


@contextmanager
def own_network():
    """Moves this thread, and all that it then starts, to a new namespace with a bridge of both families."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as home:
        assert libc.unshare(_CLONE_NEWNET) == 0, f"this test needs root: {os.strerror(ctypes.get_errno())}"
        try:
            run("ip link set lo up")
            run("ip link add name switch up type bridge")
            for subnet in SUBNETS.values():
                run(f"ip address add {subnet[1]}/{subnet.prefixlen} dev switch" + " nodad" * (subnet.version == 6))
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


class Host(ExitStack):
    """A namespace with one address, on the bridge. A command runs in it if `enter` goes before it."""

    _numbers = count(2)

    def __init__(self, version):
        super().__init__()
        subnet, number = SUBNETS[version], next(self._numbers)
        self.ip, self.port = str(subnet[number]), f"port{number}"
        hold = "mount -t sysfs -o ro sysfs /sys && echo && read _"  # UCX finds its devices in /sys
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", hold], **pipes))
        assert holder.stdout.readline()
        self.enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        run(f"ip link add {self.port} up master switch type veth peer name eth0 netns {holder.pid}")
        run("ip link set lo up", *self.enter)
        run("ip link set eth0 up", *self.enter)
        run(f"ip address add {self.ip}/{subnet.prefixlen} dev eth0" + " nodad" * (version == 6), *self.enter)

    def address(self, port):
        return f"[{self.ip}]:{port}" if ":" in self.ip else f"{self.ip}:{port}"

    def bytes_sent(self):
        [row] = [row for row in Path("/proc/thread-self/net/dev").read_text().splitlines() if f"{self.port}:" in row]
        return int(row.partition(":")[2].split()[0])

    def listening_at(self):
        """The address of each listening TCP socket."""
        rows = subprocess.check_output([*self.enter, "ss", "-Htln"], text=True).splitlines()
        return [row.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for row in rows]

    def callers(self):
        """(address, port here) of each open TCP connection that another has made to this host."""

        def sockets(state):
            rows = subprocess.check_output([*self.enter, "ss", "-Htn", "state", state], text=True).splitlines()
            return [[end.rpartition(":") for end in row.split()[2:4]] for row in rows]

        ports = {here[2] for here, _ in sockets("listening")}
        calls = [(there[0].strip("[]"), here[2]) for here, there in sockets("established") if here[2] in ports]
        return {(address.removeprefix("::ffff:"), int(port)) for address, port in calls}

    @contextmanager
    def slowed(self, rate):
        run(f"tc qdisc add dev eth0 root tbf rate {rate} burst 8k latency 1s", *self.enter)
        try:
            yield
        finally:
            run("tc qdisc delete dev eth0 root", *self.enter)


@contextmanager
def cut(*hosts):
    """The packets between these hosts vanish, with no error to either. Every other host still reaches them."""
    for host in hosts:
        run(f"bridge link set dev {host.port} isolated on")
    try:
        yield
    finally:
        for host in hosts:
            run(f"bridge link set dev {host.port} isolated off")


class NameServer(socketserver.UDPServer):
    """Answers with `addresses(name)`, or with the code in `error` while that is set. `asked` counts the questions."""

    def __init__(self, version, addresses):
        self.address_family = socket.AF_INET6 if version == 6 else socket.AF_INET
        self.ip, self.addresses, self.error, self.asked = str(SUBNETS[version][1]), addresses, 0, 0
        super().__init__((self.ip, 53), None)
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client):
        query, channel = request
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        question, (kind,) = query[12 : at + 5], struct.unpack_from("!H", query, at + 1)
        known = [] if self.error else [ipaddress.ip_address(ip).packed for ip in self.addresses(".".join(labels))]
        found = [ip for ip in known if len(ip) == {1: 4, 28: 16}.get(kind)]  # A, AAAA
        flags = 0x8580 | (self.error or (0 if known else NO_SUCH_NAME))  # an answer, with authority
        records = [struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(ip)) + ip for ip in found]  # for the name asked
        channel.sendto(
            b"".join([query[:2], struct.pack("!5H", flags, 1, len(found), 0, 0), question, *records]), client
        )
        self.asked += 1

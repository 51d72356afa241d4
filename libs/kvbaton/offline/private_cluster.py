"""A cluster that only the program that started it can use, and that cannot outlive that program."""

import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from typing import Self

from kvbaton.config import ClusterConfig, WorkerConfig
from kvbaton.config.resolve import SECTIONS
from kvbaton.config.source import as_overrides
from kvbaton.net.credentials import API_KEY, CLUSTER_SECRET
from kvbaton.runtime import process
from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_STOP_S = 30.0
# The one client limits its own load, so the router need never refuse it.
_PRIVATE_KEYS = {"hostname": _HOST, "port": 0, "grpc_port": 0, "max_pending_choices": 2**20}
# The user's own credentials may be known to others, and their certificates are for other addresses.
_SERVER_VARIABLES = (API_KEY, CLUSTER_SECRET, "KVBATON_TLS_", "KVBATON_CLUSTER_TLS_")
_READY = re.compile(r"ready on ports (\d+) and (\d+)\n")

_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class PrivateCluster:
    """Starts a cluster, and waits until it is ready. It listens on free loopback ports, behind a random `api_key`.

    The cluster holds one end of a socket, its lifeline, and ends when ours closes. The system closes ours however this
    process ends. Linux's parent-death signal would not do: it fires when the thread that started the child ends.
    """

    def __init__(self, config: ClusterConfig) -> None:
        self.api_key = secrets.token_urlsafe(32)
        gen = config.generation_servers
        self.concurrency = 2 * gen.max_batch_size * gen.num_instances  # requests: a full batch, and the next one
        settings = [argument for override in as_overrides(_made_private(config)) for argument in ("--set", override)]
        ours, theirs = socket.socketpair()
        _lifelines.add(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvbaton", "private-cluster", f"--lifeline={theirs.fileno()}", *settings],
                stdin=subprocess.DEVNULL,
                env=_environment(self.api_key),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C, or a notebook's interrupt, stops the call and not the cluster
            )
        self._stop = weakref.finalize(self, _stop, self._process, ours)  # also at exit, and when this is collected
        try:
            port, grpc_port = self._wait_until_ready(ours)
        except BaseException:
            self.close()
            raise
        self.url, self.grpc_address = f"http://{_HOST}:{port}", f"{_HOST}:{grpc_port}"

    @property
    def closed(self) -> bool:
        return not self._stop.alive

    def close(self) -> None:
        """Returns once the cluster has ended, and its memory is free."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_until_ready(self, lifeline: socket.socket) -> tuple[str, str]:
        lifeline.settimeout(None)  # the program may have set a default, and a download can take hours
        received = b""
        while more := lifeline.recv(4096):
            received += more.replace(process.HEARTBEAT, b"")
            if ready := _READY.fullmatch(received.decode(errors="replace")):
                lifeline.shutdown(socket.SHUT_RD)  # or unread heartbeats would fill the socket, and block the sender
                return ready[1], ready[2]
        ended = f"the cluster ended with status {self._process.wait()} before it was ready"
        raise SetupError(received.decode(errors="replace") or ended)


def report_ready(lifeline: int, config: ClusterConfig) -> None:
    """Called in the cluster's own process, to tell the PrivateCluster that waits for it."""
    os.write(lifeline, f"ready on ports {config.port} and {config.grpc_port}\n".encode())


def _made_private(config: ClusterConfig) -> ClusterConfig:
    """Replaces the config's addresses with private ones, and the default transport with gRPC."""
    replaced = [key for key in _PRIVATE_KEYS if key in config.model_fields_set]
    changes: dict[str, object] = dict(_PRIVATE_KEYS)
    for name in SECTIONS:
        section: WorkerConfig = getattr(config, name)
        replaced += [f"{name}.{key}" for key in ("urls", "dns") if getattr(section, key)]
        transceiver = section.cache_transceiver_config
        if transceiver.backend == "DEFAULT":  # that is NIXL, whose ports would let any user of the host read the KV
            transceiver = transceiver.model_copy(update={"backend": "GRPC"})
        changes[name] = section.model_copy(update={"urls": (), "dns": None, "cache_transceiver_config": transceiver})
    if replaced:
        log.warning("these keys have no effect on a private cluster: %s", ", ".join(replaced))
    return config.model_copy(update=changes)


def _environment(api_key: str) -> dict[str, str]:
    """The cluster's environment. It carries the key, since other users can read a process's arguments."""
    inherited = {name: value for name, value in os.environ.copy().items() if not name.startswith(_SERVER_VARIABLES)}
    return {"KVBATON_LOG_LEVEL": "warning"} | inherited | {API_KEY: api_key}


def _stop(cluster: "subprocess.Popen[bytes]", lifeline: socket.socket) -> None:
    with lifeline:
        cluster.send_signal(signal.SIGINT)  # does nothing in a fork of this process, whose child the cluster is not
        with suppress(subprocess.TimeoutExpired):
            cluster.wait(_STOP_S)
        cluster.kill()
        cluster.wait()


def _close_inherited_lifelines() -> None:
    """A fork, such as a data loader's worker, would otherwise keep the cluster alive after its owner was killed."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_close_inherited_lifelines)

"""Real sidecar processes, with the test in the place of their workers."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from kvbaton.kv.shared_memory import attach, map_pool
from kvbaton.kv.signed_lease import sign
from kvbaton.net.rpc import dial
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub
from support.stand_in_gpu import look_into

MAIN = """
import asyncio, logging, pathlib, sys, uvloop
from kvbaton_sidecar.service import serve
logging.basicConfig(level=logging.INFO)
try:
    uvloop.run(serve(pathlib.Path(sys.argv[1]), "127.0.0.1", int(sys.argv[2])))
except KeyboardInterrupt:
    pass
"""


class Sidecar:
    def __init__(self, socket, env, prelude, gpu):
        self.socket, self.env, self.prelude, self.gpu = socket, env, prelude, gpu
        self.log_path = socket.with_suffix(".log")
        self.attachment = self.channel = self.fd = None
        self.start()

    def start(self, port=0):
        with self.log_path.open("a") as log:
            command = [sys.executable, "-c", self.prelude + MAIN, self.socket, str(port)]
            self.process = subprocess.Popen(command, env=os.environ | self.env, stdout=log, stderr=log)

    async def attach(self, size, transport=pb.TRANSPORT_NIXL, *, adopt=False, tiers=None):
        await self.detach(keep_pool=adopt)
        request = pb.AttachRequest(pool_bytes=size, transport=transport, gpu=self.gpu, tiers=tiers)
        self.attachment = await attach(self.socket, request, self.fd)
        self.fd = self.attachment.pool_fd
        self.source = self.lend(1, (0, size))
        self.bytes = np.frombuffer((look_into if self.gpu else map_pool)(self.attachment.pool), np.uint8)
        self.channel = dial(self.source.address)
        self.stub = TransferServiceStub(self.channel)
        return self

    async def detach(self, *, keep_pool=False):
        if self.attachment:
            self.attachment.close()
            await self.channel.close()
            self.attachment = None
        if self.fd is not None and not keep_pool:
            os.close(self.fd)
            self.fd = None

    def lend(self, serial, *ranges):
        """A source that opens each (start, end)."""
        response = self.attachment.response
        lease = sign(response.lease_key, serial, *np.array(ranges).T)
        return pb.SidecarAddress(
            address=response.sidecar.address, incarnation=response.sidecar.incarnation, lease=lease
        )

    def fill(self, seed=0):
        # No zeros, so that a byte that has not landed can be told from one that has.
        self.bytes[:] = np.frombuffer(np.random.default_rng(seed).bytes(len(self.bytes)), np.uint8) | 1
        return self

    def pull(self, source, ranges, timeout_ms=20_000, patience_ms=0):
        """`ranges` holds (source offset, destination offset, length)."""
        sources, destinations, lengths = zip(*ranges, strict=True) if ranges else ((), (), ())
        request = pb.PullRequest(
            source=source,
            source_offsets=sources,
            destination_offsets=destinations,
            lengths=lengths,
            timeout_ms=timeout_ms,
            patience_ms=patience_ms,
        )
        return self.stub.Pull(request)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def port(self):
        return int(self.source.address.rpartition(":")[2])

    @property
    def log(self):
        return self.log_path.read_text()


@pytest.fixture
def folder():
    # pytest's own folders can be too long for a Unix socket's path.
    with tempfile.TemporaryDirectory(prefix="kvb-") as name:
        yield Path(name)


@pytest.fixture
async def start(folder):
    """Starts a sidecar, with `prelude` run in its process first and the other arguments in its environment."""
    started = []

    def start(prelude="", gpu="", **env):
        started.append(Sidecar(folder / f"{len(started)}.sock", env, prelude, gpu))
        return started[-1]

    yield start
    for sidecar in started:
        sidecar.kill()
        await sidecar.detach()

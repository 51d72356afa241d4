"""Bytes by NIXL READ over UCX: TCP, or RDMA on the devices that UCX_NET_DEVICES names.

Within one host, UCX uses cross-memory attach, or CUDA IPC between GPUs.
"""

import asyncio
import importlib
import logging
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from mmap import PAGESIZE, mmap
from typing import Any, Protocol, TypeVar

import numpy as np

from kvbaton.errors import Unavailable
from kvbaton.kv.gpu_memory import Gpu, GpuError, GpuMemory
from kvbaton.net.interfaces import interface_of
from kvbaton.v1.transfer_pb2 import TRANSPORT_NIXL, DescribeResponse, NixlEndpoint, SignedLease
from kvbaton_sidecar.link import GRACE_SECONDS, exit_to_stop_transfers
from kvbaton_sidecar.memory import HostMemory
from kvbaton_sidecar.ranges import Column, Copies

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The progress thread sleeps this long unless UCX wakes it. At 0, which NIXL's Python wrapper sets, it spins a core.
_PROGRESS_DELAY_US = 100_000
_LONGEST_POLL_SECONDS = 0.02


def set_defaults(own_host: str) -> None:
    """Sets defaults for the environment variables of NIXL and UCX. Values that the user has set are kept."""
    os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")  # a failure reaches us as an exception, and is logged once
    os.environ.setdefault("UCX_LOG_LEVEL", "error")
    os.environ.setdefault("UCX_TCP_TX_SEG_SIZE", "512k")
    os.environ.setdefault("UCX_TCP_RX_SEG_SIZE", "512k")
    # UCX's memory type cache treats unknown addresses as host memory, and learns of VRAM only if it finds
    # libcudart.so.12.
    os.environ.setdefault("UCX_MEMTYPE_CACHE", "n")
    # UCX's IPC cache would keep a peer's pool open for good, so the peer's replacement could not get that VRAM.
    # NixlLink holds the pool open instead, only for as long as the peer lives.
    os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
    # Else reads go through the host, unless there is NVLink.
    os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
    # UCX would listen on every interface and RDMA device, and whoever reaches it can read and write the pool.
    if "UCX_NET_DEVICES" not in os.environ:
        advice = "give the sidecar one of this host's addresses with --host, or name NIXL's devices in UCX_NET_DEVICES"
        os.environ["UCX_NET_DEVICES"] = device = interface_of(own_host, advice)
        os.environ.setdefault("UCX_TCP_BRIDGE_ENABLE", "y")  # or it would pass over that interface, if it is a bridge
        if device != "lo":
            logger.info("NIXL uses TCP on %s alone; for RDMA or other interfaces, set UCX_NET_DEVICES", device)


class Region(Protocol):
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def gpu(self) -> Gpu | None: ...


class NixlAgent:
    """One region of memory, registered with NIXL. Making one blocks, and raises if NIXL is missing or cannot start."""

    def __init__(self, name: str, region: Region) -> None:
        self._nixl: Any = importlib.import_module("nixl_cu12._bindings")
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True  # over TCP, it is what answers other sidecars' reads
        config.pthrDelay = _PROGRESS_DELAY_US
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = self._nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {})
        self._gpu = region.gpu
        self.endpoint = self._register(region)
        self.endpoint.agent_metadata = self._agent.getLocalMD()
        self._scrap = HostMemory(mmap(-1, PAGESIZE))  # for `drain`
        self._scrap_endpoint = self._register(self._scrap)
        # Within one host, a NIXL call copies the bytes before it returns, so calls are made off the event loop. No call
        # waits for a peer, so one thread is enough.
        self._thread = ThreadPoolExecutor(1, "nixl", region.gpu.use if region.gpu else None)

    async def close(self) -> None:
        """After this, no thread of ours touches the pool."""
        await self.run(delattr, self, "_agent")
        self._thread.shutdown()

    def run(self, call: Callable[..., T], *args: object) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, call, *args)

    # Call the methods below through `run`. NIXL's exceptions have no common base but Exception.

    def add_peer(self, endpoint: NixlEndpoint) -> bytes:
        name: bytes = self._agent.loadRemoteMD(endpoint.agent_metadata)
        return name

    def remove_peer(self, name: bytes) -> None:
        with suppress(self._nixl.nixlNotFoundError):  # NIXL itself forgets a peer that has disconnected
            self._agent.invalidateRemoteMD(name)

    def open_pool(self, description: DescribeResponse) -> GpuMemory | None:
        """Maps a peer's pool by CUDA IPC.

        None if that is impossible, as from another host or without GPU peer access.
        """
        if self._gpu and description.ipc_handle:
            with suppress(GpuError):
                return self._gpu.open(description.ipc_handle, description.pool_bytes)
        return None

    def start_read(self, peer: bytes, theirs: NixlEndpoint, copies: Copies) -> int | None:
        """The handle of a transfer in flight; None if it is already done."""
        return self._start_read(self.endpoint, peer, theirs, copies)

    def poll(self, handle: int) -> int | None:
        return self._step(self._agent.getXferStatus, handle)

    def drain(self) -> None:
        """Returns once UCX has done every copy that it had queued.

        If a peer dies while a transfer is being posted, NIXL raises at once, but the reads that it had already posted
        still complete. NIXL makes UCX finish its queue only when it polls a transfer in flight. So this starts and
        polls a one-byte transfer from a temporary agent.
        """
        other = NixlAgent(secrets.token_hex(16), self._scrap)
        peer = self.add_peer(other.endpoint)
        one_byte = Copies(*np.array([[0], [1], [1]], np.uint64))
        handle = self._start_read(self._scrap_endpoint, peer, other.endpoint, one_byte)
        while handle is not None:
            handle = self.poll(handle)
        self.remove_peer(peer)

    def _register(self, region: Region) -> NixlEndpoint:
        endpoint = NixlEndpoint(base_address=region.address, gpu=region.gpu.number if region.gpu else None)
        rows = [(region.address, region.size, endpoint.gpu, "")]
        self._agent.registerMem(self._nixl.nixlRegDList(self._kind(endpoint), rows))
        return endpoint

    def _start_read(self, ours: NixlEndpoint, peer: bytes, theirs: NixlEndpoint, copies: Copies) -> int | None:
        local = self._descriptors(ours, copies.destinations, copies.lengths)
        remote = self._descriptors(theirs, copies.sources, copies.lengths)
        handle: int = self._agent.createXferReq(self._nixl.NIXL_READ, local, remote, peer)
        return self._step(self._agent.postXferReq, handle)

    def _step(self, call: Callable[[int], object], handle: int) -> int | None:
        status = None
        try:
            status = call(handle)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._agent.releaseXferReq(handle)
        return handle if status == self._nixl.NIXL_IN_PROG else None

    def _descriptors(self, owner: NixlEndpoint, offsets: Column, lengths: Column) -> object:
        """NIXL finds a range's registration by its address and by the owner's number for the device."""
        rows = np.column_stack([offsets + np.uint64(owner.base_address), lengths, np.full_like(lengths, owner.gpu)])
        return self._nixl.nixlXferDList(self._kind(owner), rows)

    def _kind(self, owner: NixlEndpoint) -> object:
        return self._nixl.VRAM_SEG if owner.HasField("gpu") else self._nixl.DRAM_SEG


class NixlLink:
    transport = TRANSPORT_NIXL

    def __init__(self, agent: NixlAgent, address: str, description: DescribeResponse) -> None:
        self._agent = agent
        self._address = address
        self._description = description
        # These two are set on the agent's thread, by the first read.
        self._peer: bytes | None = None
        # With its cache off, UCX opens and closes the peer's whole pool around each copy. While we hold the pool open,
        # CUDA only counts those calls.
        self._open_pool: GpuMemory | None = None

    @property
    def holds_pool_open(self) -> bool:
        return self._open_pool is not None

    async def read(self, lease: SignedLease, copies: Copies, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        reason = f"a transfer from {self._address} is still in progress {GRACE_SECONDS:g} s past its timeout"
        last_resort = loop.call_at(deadline + GRACE_SECONDS, exit_to_stop_transfers, reason)
        transfer = asyncio.create_task(self._transfer(copies))
        while not transfer.done():
            with suppress(asyncio.CancelledError):  # the bytes land whether or not they are still wanted
                await asyncio.wait([transfer])
        last_resort.cancel()
        if error := transfer.exception():
            raise Unavailable(f"NIXL could not read from {self._address}: {error}")
        if loop.time() > deadline:
            raise TimeoutError

    async def _transfer(self, copies: Copies) -> None:
        clock = asyncio.get_running_loop().time
        began = clock()
        handle = await self._agent.run(self._start, copies)
        while handle is not None:
            # NIXL has no completion signal, so poll. A pause in proportion to the time so far adds little to any
            # transfer.
            await asyncio.sleep(min((clock() - began) / 16, _LONGEST_POLL_SECONDS))
            handle = await self._agent.run(self._agent.poll, handle)

    def _start(self, copies: Copies) -> int | None:
        if self._peer is None:
            self._peer = self._agent.add_peer(self._description.nixl)
            self._open_pool = self._agent.open_pool(self._description)
            if self.holds_pool_open:
                logger.info("reading the pool at %s by CUDA IPC", self._address)
        try:
            return self._agent.start_read(self._peer, self._description.nixl, copies)
        except Exception:
            try:
                self._agent.drain()
            except Exception as error:
                exit_to_stop_transfers(f"a failed transfer from {self._address} may still be landing ({error})")
            raise

    def close(self) -> None:
        if self._peer is not None:
            self._agent.run(self._agent.remove_peer, self._peer)
        if self._open_pool is not None:
            self._agent.run(self._open_pool.close)

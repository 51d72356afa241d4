"""A real transfer between two sidecars' pools, timed and compared byte for byte."""

import asyncio
from collections.abc import Sequence
from mmap import mmap
from pathlib import Path
from time import perf_counter

import grpc
import numpy as np
from numpy.typing import NDArray

from kvbaton.kv.gpu_memory import GpuMemory
from kvbaton.kv.transports import TRANSPORT_NAMES
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton_engine.backends.check import Check
from kvbaton_engine.worker.sidecar import LocalSidecar

_BLOCK_BYTES, _BLOCKS = 1 << 20, 128
_POOL_BYTES = _BLOCK_BYTES * _BLOCKS
_ROUNDS = 4  # the first also connects, and touches the pools' pages
_TIMEOUT_MS = 60_000


async def check_transfer(sockets: Sequence[Path], gpus: Sequence[str], transport: pb.Transport.ValueType) -> Check:
    """Times and verifies a transfer from the first sidecar to the second. A GPU's UUID is empty for host memory."""
    source, destination = await asyncio.gather(
        *(LocalSidecar.connect(socket, _POOL_BYTES, transport, gpu) for socket, gpu in zip(sockets, gpus, strict=True))
    )
    random = np.random.default_rng(0)
    blocks = np.frombuffer(random.bytes(_POOL_BYTES), np.uint8).reshape(_BLOCKS, _BLOCK_BYTES)
    _write(source.memory, blocks)
    order = random.permutation(_BLOCKS)  # so that ranges are not joined, as a prompt's blocks seldom are
    copies = np.column_stack([order, np.arange(_BLOCKS), np.ones_like(order)]) * _BLOCK_BYTES
    lease = source.lend(np.array([0]), np.array([_POOL_BYTES]))

    seconds = []
    for _ in range(_ROUNDS):
        began = perf_counter()
        try:
            pulled = await destination.pull(lease, copies, _TIMEOUT_MS)
        except grpc.aio.AioRpcError as error:
            return Check("KV transfer", False, error.details() or error.code().name)
        seconds.append(perf_counter() - began)

    path = TRANSPORT_NAMES[pulled.transport] + (" with CUDA IPC" if pulled.cuda_ipc else "")
    pools = "in host memory" if not gpus[0] else "on one GPU" if gpus[0] == gpus[1] else "on two GPUs"
    if not np.array_equal(_read(destination.memory), blocks[order].ravel()):
        return Check("KV transfer", False, f"{path} changed the bytes, between pools {pools}")
    return Check("KV transfer", True, f"{path}, between pools {pools}: {_POOL_BYTES / min(seconds) / 1e9:.1f} GB/s")


def _write(pool: mmap | GpuMemory, data: NDArray[np.uint8]) -> None:
    if isinstance(pool, mmap):
        pool.write(data.data)
    else:
        pool.gpu.use()
        pool.upload([slice(0, len(pool))], data.ctypes.data)


def _read(pool: mmap | GpuMemory) -> NDArray[np.uint8]:
    if isinstance(pool, mmap):
        return np.frombuffer(pool, np.uint8)
    data = np.empty(len(pool), np.uint8)
    pool.gpu.use()
    pool.download([slice(0, len(pool))], data.ctypes.data)
    return data

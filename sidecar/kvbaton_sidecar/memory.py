"""A pool's bytes, on the host or on a GPU, as the transports use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from mmap import mmap

import numpy as np

from kvbaton.kv.gpu_memory import GpuError, GpuMemory
from kvbaton_sidecar.link import exit_to_stop_transfers
from kvbaton_sidecar.ranges import size_of


def address_of(buffer: mmap | bytes | bytearray) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


class HostMemory:
    gpu = None

    def __init__(self, mapping: mmap) -> None:
        self.address = address_of(mapping)
        self.size = len(mapping)
        self._mapping = mapping

    def gather(self, parts: list[slice]) -> bytes:
        return b"".join(self._mapping[part] for part in parts)

    def scatter(self, parts: list[slice], data: bytes) -> None:
        view, at = memoryview(data), 0
        for part in parts:
            end = at + part.stop - part.start
            self._mapping[part] = view[at:end]
            at = end

    def close(self) -> None:
        self._mapping.close()


class Vram:
    """A pool in GPU memory. Copies are a few megabytes and block the event loop, so none outlives a cancelled pull."""

    def __init__(self, memory: GpuMemory) -> None:
        self.gpu = memory.gpu
        self.address = memory.address
        self.size = len(memory)
        self.ipc_handle = memory.share()
        self._memory = memory

    def gather(self, parts: list[slice]) -> bytes:
        data = bytearray(size_of(parts))
        self.download(parts, address_of(data))
        return bytes(data)

    def scatter(self, parts: list[slice], data: bytes) -> None:
        self.upload(parts, address_of(data))

    def download(self, parts: list[slice], host_address: int) -> None:
        with exit_on_gpu_error():
            self._memory.download(parts, host_address)

    def upload(self, parts: list[slice], host_address: int) -> None:
        with exit_on_gpu_error():
            self._memory.upload(parts, host_address)

    def close(self) -> None:
        with exit_on_gpu_error():
            self._memory.free()


Memory = HostMemory | Vram


@contextmanager
def exit_on_gpu_error() -> Iterator[None]:
    """Exits on a GPU error, since the process cannot recover from one, or tell which copies are still in progress."""
    try:
        yield
    except GpuError as error:
        exit_to_stop_transfers(f"{error}, and a copy may be in progress")

"""Memory on a GPU, without torch. Every call that a pool needs of the CUDA driver is here."""

import ctypes
import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any
from uuid import UUID

from kvbaton.setup_error import SetupError

_HANDLE_BYTES = 64
_PAGE_BYTES = 2 << 20  # IPC shares whole pages, so an allocation should leave no part of one to another
_STREAM = 0  # the default one


class GpuError(SetupError):
    pass


class Gpu:
    """One GPU's primary context, which is also the one that torch and UCX use.

    It is named by its UUID, since its number differs between processes with different CUDA_VISIBLE_DEVICES.
    """

    def __init__(self, uuid: str) -> None:
        _call("cuInit", 0)
        devices = [_call("cuDeviceGet", number) for number in range(_call("cuDeviceGetCount"))]
        seen = [str(UUID(bytes=_call("cuDeviceGetUuid", device).bytes)) for device in devices]
        self.uuid = uuid.removeprefix("GPU-")
        if self.uuid not in seen:
            raise GpuError(
                f"the GPU {self.uuid} is not among those that this process sees ({', '.join(seen)}); a worker and its "
                "sidecar need the same GPU, so check CUDA_VISIBLE_DEVICES, or start the worker with --start-sidecars"
            )
        self.number = seen.index(self.uuid)
        self._context = _primary_context(devices[self.number])
        self.use()

    def use(self) -> None:
        """Makes the context current on this thread, as the other methods need. The constructor calls it too."""
        _call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> "GpuMemory":
        """Allocates `size` bytes, filled with zeros."""
        memory = GpuMemory(self, int(_call("cuMemAlloc", -(-size // _PAGE_BYTES) * _PAGE_BYTES)), size)
        _call("cuMemsetD8", memory.address, 0, size)
        _call("cuStreamSynchronize", _STREAM)
        return memory

    def open(self, handle: bytes, size: int) -> "GpuMemory":
        """Opens another process's allocation by its IPC handle. Each `open` needs a matching `close`."""
        shared = _driver().CUipcMemHandle()
        ctypes.memmove(shared.getPtr(), handle.ljust(_HANDLE_BYTES, b"\0"), _HANDLE_BYTES)
        flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return GpuMemory(self, int(_call("cuIpcOpenMemHandle", shared, flags)), size)

    def pin(self, host_address: int, size: int) -> None:
        """Lets the GPU copy straight to and from this host memory."""
        _call("cuMemHostRegister", host_address, size, 0)

    def unpin(self, host_address: int) -> None:
        _call("cuMemHostUnregister", host_address)


class GpuMemory:
    """Bytes in VRAM. `torch.as_tensor` makes a flat uint8 tensor of them, with no copy."""

    def __init__(self, gpu: Gpu, address: int, size: int) -> None:
        self.gpu = gpu
        self.address = address
        self._size = size

    def __len__(self) -> int:
        return self._size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 2, "shape": (self._size,), "strides": None, "typestr": "|u1", "data": (self.address, False)}

    def share(self) -> bytes:
        """The handle by which another process opens it."""
        shared = _call("cuIpcGetMemHandle", self.address)
        return ctypes.string_at(shared.getPtr(), _HANDLE_BYTES)

    def download(self, parts: Sequence[slice], host_address: int) -> None:
        """Copies the parts to host memory, end to end, and waits until they are there."""
        for part in parts:
            _call("cuMemcpyDtoHAsync", host_address, self.address + part.start, part.stop - part.start, _STREAM)
            host_address += part.stop - part.start
        _call("cuStreamSynchronize", _STREAM)

    def upload(self, parts: Sequence[slice], host_address: int) -> None:
        """Copies contiguous host memory into the parts. When it returns, any process's kernels see the bytes."""
        for part in parts:
            _call("cuMemcpyHtoDAsync", self.address + part.start, host_address, part.stop - part.start, _STREAM)
            host_address += part.stop - part.start
        _call("cuStreamSynchronize", _STREAM)

    def free(self) -> None:
        """Frees the memory. Only the process that allocated it calls this."""
        _call("cuMemFree", self.address)

    def close(self) -> None:
        """Unmaps the memory, in a process that opened it by its IPC handle."""
        _call("cuIpcCloseMemHandle", self.address)


def _primary_context(device: object) -> object:
    try:
        return _call("cuDevicePrimaryCtxRetain", device)
    except GpuError as error:
        mode = _call("cuDeviceGetAttribute", _driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device)
        if mode != _driver().CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS:
            raise
        raise GpuError(
            f"{error}: the GPU's compute mode is EXCLUSIVE_PROCESS, but a worker and its sidecar both use it; "
            "run `nvidia-smi --compute-mode=DEFAULT`, or share the GPU through MPS"
        ) from None


@cache
def _driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise GpuError("a pool on a GPU needs cuda-bindings: pip install 'kvbaton[cuda]'") from None


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:
        raise GpuError(f"the CUDA driver cannot be loaded: {error}") from None
    if status:
        raise GpuError(f"{name} failed with {status.name}")
    return results[0] if results else None

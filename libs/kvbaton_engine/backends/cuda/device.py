"""Moving data to the GPU without waiting for it. The same code runs on CPU tensors, in Triton's interpreter."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Makes this the calling thread's current GPU, on which Triton launches.

    Each new thread starts on the first GPU.
    """
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copies an array to pinned memory, which torch does not reuse until the copies queued from it have ended."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True)


def fill(buffer: torch.Tensor, array: NDArray[Any] | torch.Tensor) -> None:
    """Overwrites the first rows of a buffer whose address a graph holds."""
    source = array if isinstance(array, torch.Tensor) else staged(array, buffer.device)
    buffer[: len(array)].copy_(source, non_blocking=True)


def wait(device: torch.device) -> None:
    """Returns once all queued work is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def fence(device: torch.device) -> Callable[[], None]:
    """Gives a call with which any thread can sleep until the work that has been queued so far is done."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


class Heartbeat:
    """A count that the GPU raises as it works through its queue, and that any thread can read without waiting."""

    def __init__(self, device: torch.device) -> None:
        self._on_device = torch.zeros(1, dtype=torch.int64, device=device)
        self._on_host = torch.zeros(1, dtype=torch.int64, pin_memory=device.type == "cuda")

    def beat(self) -> None:
        self._on_host.copy_(self._on_device.add_(1), non_blocking=True)

    def count(self) -> int:
        return int(self._on_host)

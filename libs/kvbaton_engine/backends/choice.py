"""Which backend a rank runs on. A host with no GPU finds that out without importing torch."""

import ctypes
import logging
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Backend
from kvbaton_engine.backends.native import NativeBackend

log = logging.getLogger(__name__)


def choose(config: WorkerConfig, gpu: int = 0, cores_fd: int | None = None) -> Backend:
    """Creates the backend. A `gpu` index past the last GPU wraps around."""
    if not (gpus := usable_gpus()):
        return NativeBackend(cores_fd=cores_fd)
    from kvbaton_engine.backends.cuda import CudaBackend
    from kvbaton_engine.backends.cuda.graphs import GraphSizes

    if (ranks := config.ranks_per_host) > gpus:
        here = " on each host" if config.num_hosts > 1 else ""
        raise SetupError(f"a worker of {ranks} ranks{here} needs a GPU for each, but this host shows {gpus}")
    return CudaBackend(f"cuda:{gpu % gpus}", config, GraphSizes.of(config), wanted_attention())


def wanted_attention() -> str:
    return _setting("KVBATON_ATTENTION", "auto", "flashinfer", "triton")


@cache
def usable_gpus() -> int:
    """The number of usable GPUs; 0 means the CPU.

    With a GPU, the first call imports torch, which blocks for seconds.
    """
    if (wanted := _setting("KVBATON_BACKEND", "auto", "native", "cuda")) == "native":
        return 0
    gpus = _driver_gpus()
    if not (lack := _software_lack() if gpus else "there is no NVIDIA driver, or it shows no GPU"):
        import_module("kvbaton_engine.backends.cuda")
        return gpus
    if wanted == "cuda":
        raise SetupError(f"KVBATON_BACKEND is cuda, but {lack}")
    if gpus:
        log.warning("running on the CPU although there is a GPU, because %s", lack)
    return 0


def _driver_gpus() -> int:
    """The number of GPUs that the driver shows, after CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _software_lack() -> str | None:
    import torch

    if torch.version.cuda is None or not find_spec("triton"):
        return "it takes Triton and a CUDA build of torch: install kvbaton[cuda]"
    if not torch.cuda.is_available():
        return f"its driver cannot run this torch, which is built for CUDA {torch.version.cuda}"
    return None


def _setting(name: str, *values: str) -> str:
    value = os.environ.get(name, "").strip().lower() or values[0]
    if value not in values:
        raise SetupError(f"{name} must be one of {', '.join(values)}, not {os.environ[name]!r}")
    return value

"""What the kernels need to know of a GPU, and what the fingerprint says of it."""

from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for sm_90
    shared_memory: int  # the most bytes that one thread block may have
    processors: int  # streaming multiprocessors

    @staticmethod
    def of(device: torch.device) -> "Chip":
        """Reads the device's properties. Triton's interpreter is treated as an H100."""
        if device.type != "cuda":
            return H100
        card = torch.cuda.get_device_properties(device)
        shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Chip(10 * card.major + card.minor, shared_memory, card.multi_processor_count)

    @property
    def has_large_tiles(self) -> bool:
        """Hopper and the data centre's Blackwell multiply straight from shared memory, and have more of it."""
        return self.capability // 10 in (9, 10)

    @property
    def compilers(self) -> str:
        """The versions of Triton and ptxas. Triton brings its own ptxas, but TRITON_PTXAS_PATH can name another."""
        return f"triton {triton.__version__}, ptxas {get_ptxas(self.capability).version}"


H100 = Chip(90, 227 << 10, 132)


def driver_release() -> str:
    """The NVIDIA driver's version text. Empty where the driver gives none, as under WSL."""
    path = Path("/proc/driver/nvidia/version")
    return path.read_text() if path.exists() else ""

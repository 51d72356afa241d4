"""Two GPUs made of host memory, for the processes that are started with `build(folder)` in their environment."""

import struct
import subprocess
from mmap import mmap
from pathlib import Path
from uuid import UUID

GPUS = [str(UUID(bytes=bytes([byte, 0, *[byte] * 14]))) for byte in (0xA0, 0xA1)]

# UCX sees that this memory is the host's, so NIXL refuses it as VRAM. These are run first in a sidecar, and pass VRAM
# off as host memory on a device of its own, so that a descriptor of the wrong kind or device still finds nothing.
NIXL_READS_VRAM = """
import numpy, nixl_cu12._bindings as nixl
def as_host(make, moved):
    return lambda kind, rows: make(nixl.DRAM_SEG, moved(rows) if kind == nixl.VRAM_SEG else rows)
nixl.nixlXferDList = as_host(nixl.nixlXferDList, lambda rows: rows + numpy.uint64([0, 0, 100]))
"""
NIXL_TAKES_VRAM = f"""{NIXL_READS_VRAM}
nixl.nixlRegDList = as_host(nixl.nixlRegDList, lambda rows: [(*row[:2], row[2] + 100, row[3]) for row in rows])
"""


def build(folder):
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0,1"}


def look_into(gpu_pool):
    """The bytes of a pool, from a process that has no driver."""
    pid, fd = struct.unpack_from("NN", gpu_pool.ipc_handle)
    with Path(f"/proc/{pid}/fd/{fd}").open("r+b") as file:
        return mmap(file.fileno(), gpu_pool.pool_bytes)

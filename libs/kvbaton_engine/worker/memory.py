"""How large a KV pool may be."""

from contextlib import suppress
from pathlib import Path

import psutil

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError

DEFAULT_FRACTION = 0.5  # the host's memory is not ours alone, as a GPU's would be
CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes that this process could still take, on the host and within its container."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return int(free)


def pool_blocks(
    config: WorkerConfig, max_seq_len: int, token_bytes: int, weight_bytes: int, free: int, workers: int
) -> int:
    """What is configured, or else this worker's share of the free memory, but no more than a full batch can use."""
    cache = config.kv_cache_config
    block_bytes = token_bytes * cache.tokens_per_block
    spare = free - weight_bytes  # the workers on a host share one copy of the weights
    if cache.max_tokens and not cache.free_gpu_memory_fraction:
        blocks = -(-cache.max_tokens // cache.tokens_per_block)
    else:
        share = int(spare * (cache.free_gpu_memory_fraction or DEFAULT_FRACTION) / workers)
        tokens = cache.max_tokens or config.max_batch_size * max_seq_len
        blocks = max(1, min(share // block_bytes, -(-tokens // cache.tokens_per_block)))
    if blocks * block_bytes > spare:
        advice = "lower kv_cache_config.max_tokens" if block_bytes <= spare else "choose a smaller model"
        raise SetupError(
            f"too little memory: the weights take {weight_bytes / 1e9:.2f} GB and the KV pool "
            f"{blocks * block_bytes / 1e9:.2f} GB, but {free / 1e9:.2f} GB is free; {advice}"
        )
    return blocks

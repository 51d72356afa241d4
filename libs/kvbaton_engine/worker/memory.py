"""How large a KV pool may be."""

from contextlib import suppress
from pathlib import Path

import psutil

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.quantization import AT_LOAD
from kvbaton.setup_error import SetupError

HOST_FRACTION = 0.5  # the host's memory is not ours alone, as a GPU's is
GPU_FRACTION = 0.9
_GPU_OVERHEAD = 2 << 30  # the sidecar's CUDA context, NCCL's buffers, the graphs and the sampler's scratch
CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes that this process could still take, on the host and within its container."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return int(free)


def gpu_needs(config: WorkerConfig, model: Architecture, max_seq_len: int, weight_bytes: int) -> int:
    """An estimate of the most that a rank takes of its GPU, beside the pool."""
    embeddings = 2 * model.vocab_size * model.hidden_size
    stages, tensor_size = config.pipeline_parallel_size, config.tensor_parallel_size
    if model.quantization.startswith("int") and model.quantization.endswith(AT_LOAD):
        weight_bytes += embeddings  # a GPU looks tokens up in a bf16 table
    # A stage at either end holds a whole table of the vocabulary on top of its layers.
    stage = weight_bytes if stages == 1 else weight_bytes * -(-model.layers // stages) // model.layers + embeddings
    tokens = config.max_num_tokens + (0 if config.enable_chunked_prefill else max_seq_len)
    mlp = 2 * model.intermediate_size
    if model.moe:  # a token has a row for each of its experts
        mlp = max(mlp, model.moe.top_k * 2 * (model.moe.intermediate_size + model.hidden_size))
    layer = tokens * 4 * (8 * model.hidden_size + mlp)
    # Scoring a prompt takes logits for every token, and gathering them from several ranks takes copies.
    logits = config.max_num_tokens * 4 * model.vocab_size * (1 if tensor_size == 1 else 4)
    return stage // tensor_size + layer + logits + _GPU_OVERHEAD


def pool_blocks(
    config: WorkerConfig,
    max_seq_len: int,
    block_bytes: int,
    weight_bytes: int,
    free: int,
    workers: int,
    fraction: float = HOST_FRACTION,
) -> int:
    """What is configured, or else this worker's share of the free memory, but no more than a full batch can use.

    It counts blocks of `block_bytes`, which is one block of every cache group.
    """
    cache = config.kv_cache_config
    spare = free - weight_bytes  # the workers on a host share one copy of the weights
    if cache.max_tokens and not cache.free_gpu_memory_fraction:
        blocks = -(-cache.max_tokens // cache.tokens_per_block)
    else:
        share = int(spare * (cache.free_gpu_memory_fraction or fraction) / workers)
        tokens = cache.max_tokens or config.max_batch_size * max_seq_len
        blocks = max(1, min(share // block_bytes, -(-tokens // cache.tokens_per_block)))
    if blocks * block_bytes > spare:
        advice = "lower kv_cache_config.max_tokens" if block_bytes <= spare else "choose a smaller model"
        raise SetupError(
            f"too little memory: the model takes {weight_bytes / 1e9:.2f} GB and the KV pool "
            f"{blocks * block_bytes / 1e9:.2f} GB, but {free / 1e9:.2f} GB is free; {advice}"
        )
    return blocks

"""How large a KV pool may be."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from kvbaton.config import WorkerConfig
from kvbaton.config.schema import KvCacheConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.quantization import AT_LOAD
from kvbaton.setup_error import SetupError
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.kv_cache.sizing import PoolSizer
from kvbaton_engine.scheduling.limits import Limits

HOST_FRACTION = 0.5  # the host's memory is not ours alone, as a GPU's is
GPU_FRACTION = 0.9
_GPU_OVERHEAD = 2 << 30  # the sidecar's CUDA context, NCCL's buffers, and the scratch of attention and the sampler
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Memory:
    """What a pool must fit in: the host's memory, or one rank's share of its GPU. In bytes."""

    free: int
    model: int  # what the worker needs apart from the pool
    fraction: float  # the share of the remaining memory that pools take by default
    workers: int = 1  # how many workers divide the remaining memory; on a host, they share one copy of the weights
    alone: int = 0  # what would be free if no other worker shared the GPU


def free_memory() -> int:
    """Bytes that this process could still take, on the host and within its container."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return int(free)


def free_beside_tiers(config: WorkerConfig, workers_on_host: int, free_elsewhere: Sequence[int] = ()) -> int:
    """What will be free on the worker's smallest host, once each worker has filled a host tier like this one's."""
    free = min([free_memory(), *free_elsewhere])
    tiers = config.kv_cache_config.tier_sizes.get("host", 0) * workers_on_host // config.num_hosts
    if tiers > free:
        raise SetupError(
            f"too little memory: the workers' host tiers take {tiers / 1e9:.2f} GB, but {free / 1e9:.2f} GB is free; "
            "lower kv_cache_config.host_cache_size"
        )
    return free - tiers


def check_tier_sizes(cache: KvCacheConfig, layouts: Sequence[KvLayout]) -> None:
    """Refuses a tier that could never serve a prompt, as when its size was meant in gigabytes."""
    least = 2 * sum(region.block_bytes for layout in layouts for region in layout.regions)
    for name, size in cache.tier_sizes.items():
        if size < least:
            raise SetupError(f"kv_cache_config.{name}_cache_size is in bytes, and should be {least} or more")


def gpu_needs(config: WorkerConfig, model: Architecture, limits: Limits, weight_bytes: int) -> int:
    """Estimates a rank's peak use of GPU memory apart from the pool, in bytes."""
    tensor_size = config.tensor_parallel_size
    if model.quantization.startswith("int") and model.quantization.endswith(AT_LOAD):
        weight_bytes += 2 * model.vocab_size * model.hidden_size // tensor_size  # a GPU looks tokens up in a bf16 table
    tokens = limits.max_num_tokens + (0 if limits.chunked_prefill else limits.max_seq_len)
    mlp = 2 * model.intermediate_size
    if model.moe:  # a token has a row for each of its experts
        mlp = max(mlp, model.moe.top_k * 2 * (model.moe.intermediate_size + model.hidden_size))
    layer = tokens * 4 * (8 * model.hidden_size + mlp)
    # Gathering logits from several ranks takes copies of them, and so does capping them.
    copies = 4 if tensor_size > 1 else 2 if model.soft_cap else 1
    logits = copies * limits.logit_rows * 4 * model.vocab_size
    drafter = config.speculative_config
    if config.cuda_graph_config.enabled:
        # Graphs have memory of their own for those copies, and a buffer for the result. So have a drafter's graphs.
        graph_rows = min(limits.max_batch_size * (1 + limits.max_drafts), limits.max_num_tokens)
        logits += (copies + 1 + 2 * bool(drafter)) * graph_rows * 4 * model.vocab_size
    if drafter and drafter.use_rejection_sampling:
        # The distributions of the drafts that were just verified are still held while the next are made.
        logits += 2 * limits.max_batch_size * limits.max_drafts * 4 * model.vocab_size
    return weight_bytes + layer + logits + _GPU_OVERHEAD


def pool_blocks(config: WorkerConfig, sizer: PoolSizer, memory: Memory) -> list[int]:
    """The number of blocks for each cache group.

    The pool has the configured size, or else this worker's share of the memory, but no more than a full batch can use.
    Recurrent states may take half of that share, plus whatever the paged groups leave of the other half.
    """
    cache, page_bytes = config.kv_cache_config, sizer.page_bytes()
    if allowed := cache.gpu_memory_utilization:
        memory = replace(memory, free=int(memory.free * allowed), alone=int(memory.alone * allowed), fraction=1.0)
    spare = memory.free - memory.model
    share = int(spare * (cache.free_gpu_memory_fraction or memory.fraction) / memory.workers)
    pages = sizer.demand.blocks_for(cache.max_tokens or config.max_batch_size * sizer.max_seq_len)
    for_states = share - min(pages * page_bytes, share // 2)
    if cache.max_tokens and not cache.free_gpu_memory_fraction:
        states = sizer.states(min(for_states, spare - pages * page_bytes), pages)
    else:
        states = sizer.states(for_states, pages)
        pages = max(1, min(pages, (share - sizer.cost(states)) // max(1, page_bytes)))
    if (pool := pages * page_bytes + sizer.cost(states)) > spare:
        problem = _too_little(memory, pool, least_pool=page_bytes + sizer.cost(states))
        raise SetupError(f"with gpu_memory_utilization {allowed}, {problem}" if allowed else problem)
    return [sum(blocks) for blocks in zip(sizer.pages(pages), states, strict=True)]


def _too_little(memory: Memory, pool: int, least_pool: int) -> str:
    least, free = memory.model + least_pool, f"{memory.free / 1e9:.2f} GB is free"
    if memory.free < memory.alone:
        free = f"this worker's share of its GPU is {memory.free / 1e9:.2f} GB"
    if least <= memory.free:
        advice = "lower kv_cache_config.max_tokens"
    elif least <= memory.alone:
        advice = (
            f"each worker on a GPU has its own copy of the model, and one alone would fit in {memory.alone / 1e9:.2f} "
            "GB: run one gen and no ctx (--set context_servers.num_instances=0), or give each worker a GPU"
        )
    else:
        advice = "choose a smaller model, or a smaller quantization"
    needs = f"the model takes {memory.model / 1e9:.2f} GB and the KV pool {pool / 1e9:.2f} GB"
    return f"too little memory: {needs}, but {free}; {advice}"

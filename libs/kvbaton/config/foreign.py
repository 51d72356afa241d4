"""TensorRT-LLM's keys that are not settings here: those that tune what we do not have, and those that ask for it.

Names are relative to the top level or to a `*_servers` section, and may hold `*`.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

NO_EFFECT = (
    "backend",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "enable_autotuner",
    "enable_iter_perf_stats",
    "num_postprocess_workers",
    "perf_metrics_max_requests",
    "print_iter_log",
    "return_perf_metrics",
    "stream_interval",
    "trust_remote_code",
    "kv_cache_config.copy_on_partial_reuse",
    "kv_cache_config.event_buffer_max_size",
    "kv_cache_config.use_kv_cache_manager_v2",
    "cache_transceiver_config.enable_pipelined_transfer",
    "cache_transceiver_config.kv_transfer_sender_future_timeout_ms",
    "cache_transceiver_config.max_tokens_in_buffer",
    "cache_transceiver_config.transceiver_runtime",
    "speculative_config.is_keep_all",
    "speculative_config.is_public_pool",
    "speculative_config.is_use_oldest",
)


class Lacking(NamedTuple):
    key: str
    asks: Callable[[Any], bool]  # whether a value turns the feature on
    feature: str


def _above_one(value: Any) -> bool:
    return value not in (1, "1")


def _one_of(*names: str) -> Callable[[Any], bool]:
    return lambda value: str(value).lower() in names


LACKING = (
    Lacking("tensor_parallel_size", _above_one, "tensor parallelism"),
    Lacking("pipeline_parallel_size", _above_one, "pipeline parallelism"),
    Lacking("context_parallel_size", _above_one, "context parallelism"),
    Lacking("enable_attention_dp", bool, "attention data parallelism"),
    Lacking("moe_*", bool, "mixture-of-experts models"),
    Lacking("quantization", bool, "quantized weights"),
    Lacking("otlp_config", bool, "OpenTelemetry tracing"),
    Lacking("router.type", _one_of("kv_cache_aware"), "cache-aware routing"),
    Lacking("kv_cache_config.dtype", _one_of("fp8", "nvfp4"), "a quantized KV cache"),
    Lacking("cache_transceiver_config.backend", _one_of("mpi", "mooncake"), "this transport"),
    Lacking("speculative_config.decoding_type", _one_of("mtp"), "multi-token prediction (MTP)"),
)


def lacking(key: str) -> Lacking | None:
    return next((row for row in LACKING if fnmatchcase(key, row.key)), None)

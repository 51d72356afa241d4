"""A cluster's settings: YAML in TensorRT-LLM's disaggregated format, plus `--set` overrides."""

from kvbaton.config.resolve import parse_config
from kvbaton.config.schema import (
    CacheTransceiverConfig,
    ClusterConfig,
    ConditionalDisaggConfig,
    KvCacheConfig,
    LatencyTargets,
    RouterConfig,
    SpeculativeConfig,
    WorkerConfig,
)
from kvbaton.config.source import load_config

__all__ = [
    "CacheTransceiverConfig",
    "ClusterConfig",
    "ConditionalDisaggConfig",
    "KvCacheConfig",
    "LatencyTargets",
    "RouterConfig",
    "SpeculativeConfig",
    "WorkerConfig",
    "load_config",
    "parse_config",
]

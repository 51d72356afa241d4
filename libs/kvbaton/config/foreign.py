"""Other servers' keys that kvbaton does not have. Those in NO_EFFECT are ignored, and those in LACKING are refused.

Names are relative to the top level or to a `*_servers` section.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

NO_EFFECT = (
    "allreduce_strategy",
    "attention_dp_config",
    "attn_backend",
    "backend",
    "build_config",
    "dwdp_config",
    "enable_attention_dp",
    "enable_autotuner",
    "enable_iter_perf_stats",
    "enable_lm_head_tp_in_adp",
    "enable_trtllm_sampler",
    "gather_generation_logits",
    "gpus_per_node",
    "moe_config",
    "num_postprocess_workers",
    "perf_metrics_max_requests",
    "pp_partition",
    "print_iter_log",
    "return_perf_metrics",
    "stream_interval",
    "trust_remote_code",
    "router.use_tokens",
    "kv_cache_config.attention_dp_events_gather_period_ms",
    "kv_cache_config.avg_seq_len",
    "kv_cache_config.copy_on_partial_reuse",
    "kv_cache_config.enable_swa_scratch_reuse",
    "kv_cache_config.event_buffer_max_size",
    "kv_cache_config.mamba_ssm_philox_rounds",
    "kv_cache_config.mamba_state_cache_interval",
    "kv_cache_config.mamba_state_config",
    "kv_cache_config.pool_ratio",
    "kv_cache_config.secondary_offload_min_priority",
    "kv_cache_config.use_kv_cache_manager_v2",
    "cache_transceiver_config.enable_pipelined_transfer",
    "cache_transceiver_config.kv_transfer_sender_future_timeout_ms",
    "cache_transceiver_config.max_tokens_in_buffer",
    "cache_transceiver_config.transceiver_runtime",
    "speculative_config.acceptance_rate_threshold",
    "speculative_config.acceptance_rate_window_size",
    "speculative_config.advanced_sampling_mode",
    "speculative_config.allow_advanced_sampling",
    "speculative_config.attention_backend",
    "speculative_config.begin_thinking_phase_token",
    "speculative_config.confidence_calibration_path",
    "speculative_config.confidence_cost_table_path",
    "speculative_config.confidence_min_predicted_gain",
    "speculative_config.context_recompute_tail",
    "speculative_config.draft_len_schedule",
    "speculative_config.draft_tensor_parallel_size",
    "speculative_config.enable_confidence_scheduling",
    "speculative_config.enable_fused_confidence_scheduler",
    "speculative_config.enable_global_pool",
    "speculative_config.enable_penalty",
    "speculative_config.end_thinking_phase_token",
    "speculative_config.global_pool_size",
    "speculative_config.is_keep_all",
    "speculative_config.is_public_pool",
    "speculative_config.is_use_oldest",
    "speculative_config.max_concurrency",
    "speculative_config.max_total_draft_tokens",
    "speculative_config.mtp_eagle_one_model",
    "speculative_config.prompt_lookup_min",
    "speculative_config.sa_config",
    "speculative_config.skip_ctx_buffer_budget_check",
    "speculative_config.use_ancestral_draft_sampling",
    "speculative_config.use_mtp_vanilla",
)


class Lacking(NamedTuple):
    key: str
    asks: Callable[[Any], bool]  # whether a value turns the feature on
    feature: str
    advice: str = ""  # added to the end of the error message


def _above_one(value: Any) -> bool:
    return value not in (1, "1")


def _one_of(*names: str) -> Callable[[Any], bool]:
    return lambda value: str(value).lower() in names


def _has_general_variables(variables: Any) -> bool:
    """Whether some variable might be meant for a program other than TensorRT-LLM, such as NCCL or UCX."""
    if not isinstance(variables, Mapping):
        return bool(variables)
    return not all(str(name).startswith(("TLLM_", "TRTLLM_")) for name in variables)


_RELAXED = "relaxed acceptance, which changes answers"
LACKING = (
    Lacking("context_parallel_size", _above_one, "context parallelism"),
    Lacking("moe_cluster_parallel_size", lambda value: value not in (1, -1), "cluster parallelism for experts"),
    Lacking(
        "dtype",
        lambda value: str(value).lower() not in ("auto", "bfloat16"),
        "arithmetic other than bf16",
        "; leave it out",
    ),
    Lacking("max_beam_width", _above_one, "beam search"),
    Lacking(
        "disagg_cluster", bool, "discovery of workers through a cluster store", "; give each section `dns` or `urls`"
    ),
    Lacking("env_overrides", _has_general_variables, "environment variables in the config", "; export them instead"),
    Lacking("model_kwargs", bool, "changing a model's config.json from this file"),
    Lacking("custom_tokenizer", bool, "a tokenizer other than the model's own"),
    Lacking("sparse_attention_config", bool, "sparse attention"),
    Lacking("kv_cache_config.dtype", _one_of("nvfp4"), "a 4-bit KV cache"),
    Lacking("kv_cache_config.mamba_ssm_cache_dtype", _one_of("float16", "bfloat16"), "a recurrent state in 16 bits"),
    Lacking("kv_cache_config.mamba_ssm_stochastic_rounding", bool, "stochastic rounding of a recurrent state"),
    Lacking("kv_cache_config.max_attention_window", bool, "windows other than the model's own, which need no key"),
    Lacking("kv_cache_config.sink_token_length", bool, "keeping a sequence's first tokens outside a window"),
    Lacking("speculative_config.markov_head_type", _one_of("gated", "rnn"), "this kind of Markov head"),
    Lacking("speculative_config.use_relaxed_acceptance_for_thinking", bool, _RELAXED),
    Lacking("speculative_config.relaxed_topk", _above_one, _RELAXED),
    Lacking("speculative_config.relaxed_delta", bool, _RELAXED),
)


def has_no_effect(key: str, value: Any) -> bool:
    """Whether the key is accepted and ignored. Check it against `lacking` first."""
    if key == "cache_transceiver_config.backend":  # whichever library moves the KV, the same bytes arrive
        return _one_of("mpi", "mooncake")(value)
    return key in NO_EFFECT or (key == "env_overrides" and bool(value))


def lacking(key: str) -> list[Lacking]:
    return [row for row in LACKING if row.key == key]

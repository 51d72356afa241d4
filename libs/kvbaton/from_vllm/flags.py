"""The flags of `vllm serve` that we take. Each goes by its name in Python, such as `max_model_len`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

SWITCH = ""  # it takes no value, and `--no-NAME` turns it off
SEVERAL = "NAME..."
JSON = "JSON"  # an object, whose fields may also be given one at a time, as `--NAME.FIELD VALUE`


@dataclass(frozen=True)
class Flag:
    key: str  # the config key that it sets; empty if it asks for what is always on
    takes: str  # the placeholder for its value
    read: Callable[[Any], Any] = lambda value: value  # gives the key's value, or raises ValueError
    short: str = ""
    replaces: str = ""  # another key, whose value in a config file would contradict the flag


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _tokens(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([km])|(\d+)([KM])", str(value))):
        return value
    number, unit = filter(None, match.groups())
    return int(Decimal(number) * {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[unit])


def _tokens_or_auto(value: Any) -> Any:
    return None if str(value).lower() in ("auto", "-1") else _tokens(value)


def _quantization(value: Any) -> Any:
    """Some of vLLM's names also pick a kernel, which has no bearing on the checkpoint's format."""
    return {"awq_marlin": "awq", "gptq_marlin": "gptq"}.get(str(value), value)


def _always_on(wanted: Any) -> None:
    if not wanted:
        raise ValueError("cannot be turned off: to leave tool calls in the text, give --tool-call-parser none")


_DRAFTERS = {
    "ngram": "NGram",
    "ngram_gpu": "NGram",
    "suffix": "SA",
    "draft_model": "DraftTarget",
    "eagle3": "Eagle3",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "mtp": "MTP",
}
_DRAFTER_KEYS = {
    "model": "speculative_model",
    "num_speculative_tokens": "max_draft_len",
    "prompt_lookup_max": "max_matching_ngram_size",
}


def _drafter(value: Any) -> dict[str, Any]:
    """Translates vLLM's speculative config. Fields that need no renaming pass through, to be validated as our keys."""
    if not isinstance(fields := json_or_text(value), Mapping):
        raise ValueError("""should be a JSON object, such as '{"method": "ngram", "num_speculative_tokens": 4}'""")
    keys = {_DRAFTER_KEYS.get(name, str(name)): item for name, item in fields.items() if item is not None}
    if "decoding_type" in keys or not keys:
        return keys
    if keys.get("speculative_model") in ("ngram", "[ngram]"):
        del keys["speculative_model"]
        keys.setdefault("method", "ngram")
    method = str(keys.pop("method", "") or _method_of(keys.get("speculative_model")))
    if not (drafter := _DRAFTERS.get("mtp" if method.endswith("_mtp") else method)):
        raise ValueError(f"has the method {method!r}, which kvbaton does not support; use {', '.join(_DRAFTERS)}")
    return {"decoding_type": drafter, **keys}


def _method_of(model: Any) -> str:
    """Infers the method from the draft model's name, as vLLM does."""
    if not model:
        raise ValueError(f"needs a method: {', '.join(_DRAFTERS)}")
    heads = ("eagle3", "dflash", "dspark", "eagle-", "medusa")
    return next((head.rstrip("-") for head in heads if head in str(model).lower()), "draft_model")


def json_or_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


FLAGS = {
    "served_model_name": Flag("served_model_name", SEVERAL),
    "revision": Flag("revision", "REVISION"),
    "max_model_len": Flag("max_seq_len", "TOKENS", _tokens_or_auto),
    "max_num_seqs": Flag("max_batch_size", "N"),
    "max_num_batched_tokens": Flag("max_num_tokens", "TOKENS", _tokens),
    "tensor_parallel_size": Flag("tensor_parallel_size", "N", short="-tp"),
    "pipeline_parallel_size": Flag("pipeline_parallel_size", "N", short="-pp"),
    # With moe_tensor_parallel_size 1, each expert stays whole, and the experts are divided among all the ranks.
    "enable_expert_parallel": Flag(
        "moe_tensor_parallel_size", SWITCH, lambda on: 1 if on else None, "-ep", replaces="moe_expert_parallel_size"
    ),
    "gpu_memory_utilization": Flag("kv_cache_config.gpu_memory_utilization", "SHARE"),
    "block_size": Flag("kv_cache_config.tokens_per_block", "TOKENS"),
    "enable_prefix_caching": Flag("kv_cache_config.enable_block_reuse", SWITCH),
    "kv_cache_dtype": Flag("kv_cache_config.dtype", "TYPE"),
    "dtype": Flag("dtype", "TYPE"),
    "quantization": Flag("quantization", "METHOD", _quantization, "-q"),
    "speculative_config": Flag("speculative_config", JSON, _drafter, "-sc"),
    "chat_template": Flag("chat_template", "TEMPLATE"),
    "tool_call_parser": Flag("tool_parser", "NAME"),
    "enable_auto_tool_choice": Flag("", SWITCH, _always_on),
    "reasoning_parser": Flag("reasoning_parser", "NAME"),
    "logprobs_mode": Flag("logprobs_mode", "MODE"),
    "trust_remote_code": Flag("trust_remote_code", SWITCH),
}

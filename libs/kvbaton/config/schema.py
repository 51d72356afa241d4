"""The resolved settings. docs/configuration.md explains each key."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kvbaton.runtime.launch import split_address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _spelled(*names: str, **aliases: str) -> BeforeValidator:
    """Accepts `names` and `aliases` in any case, with or without dashes and underscores."""

    def fold(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    known = {fold(name): name for name in names} | {fold(alias): name for alias, name in aliases.items()}
    return BeforeValidator(lambda value: known.get(fold(value), value) if isinstance(value, str) else value)


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _bytes(value: object) -> object:
    """YAML reads 50e9 as text, and Helm writes large numbers in that way."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else _not_a_switch(value)
    raise ValueError("should be a number of bytes, such as 50e9")


def _address(url: str) -> str:
    address = url.removeprefix("http://").removesuffix("/")
    if split_address(address)[1] == 0:
        raise ValueError("should have a port other than 0")
    return address


def _collector(url: str) -> str:
    if not re.fullmatch(r"(grpc|https?)://[^\s/]+(/\S*)?", url):
        raise ValueError("should be a URL that begins with grpc://, http:// or https://")
    return url


def _host_pattern(name: str) -> str:
    if not re.fullmatch(r"[\w.*-]+|\[?[0-9a-f.]*:[0-9a-f.]*:[0-9a-f:.]*\]?", name := name.lower(), re.ASCII):
        raise ValueError("should be a host's name or address, with no scheme and no port")
    return name.strip("[]").removesuffix(".")


def _origin(origin: str) -> str:
    """Normalises an origin to the form that a browser sends."""
    origin = origin.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError("should be a scheme, a host and perhaps a port, such as https://chat.example.com, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


_Whole = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0, lt=2**31)]
_Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1, lt=2**31)]
_Size = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1, le=256)]  # a number of ranks or hosts
_Port = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0, le=65535)]
_Bytes = Annotated[int, BeforeValidator(_bytes), Field(ge=0, lt=2**62)]
_Milliseconds = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=1, lt=2**31)]
_Share = Annotated[float, BeforeValidator(_not_a_switch), Field(gt=0, le=1)]
_Name = Annotated[str, Field(min_length=1), AfterValidator(str.strip)]
_UNSET_IF_OFF = BeforeValidator(lambda value: value or None)
_UNSET_IF_AUTO = BeforeValidator(lambda value: None if value == -1 else value)  # TensorRT-LLM's mark for a default
_ONE_OR_SEVERAL = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


_Policy = Literal["round_robin", "load_balancing", "kv_cache_aware"]


class RouterConfig(Section):
    # TensorRT-LLM's `conversation` sends each turn to the worker that has the earlier ones, and so does ours.
    type: Annotated[_Policy, _spelled(*get_args(_Policy), conversation="kv_cache_aware")] = "kv_cache_aware"


class KvCacheConfig(Section):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    tokens_per_block: _Count = 32
    dtype: Annotated[Literal["auto", "fp8"], _spelled("auto", "fp8", bfloat16="auto", bf16="auto", fp8_e4m3="fp8")] = (
        "auto"
    )
    max_tokens: _Count | None = None
    free_gpu_memory_fraction: _Share | None = None  # a share of the memory left after the weights
    gpu_memory_utilization: _Share | None = None  # for the weights and the pools together
    host_cache_size: _Bytes | None = None
    disk_cache_size: _Bytes | None = None
    disk_cache_path: _Name | None = None

    @property
    def tier_sizes(self) -> dict[Literal["host", "disk"], int]:
        """The bytes of each tier that is on, the quickest first."""
        sizes: dict[Literal["host", "disk"], int | None] = {"host": self.host_cache_size, "disk": self.disk_cache_size}
        return {name: size for name, size in sizes.items() if size and self.enable_block_reuse}

    @model_validator(mode="after")
    def _disk_has_size_and_path(self) -> Self:
        if self.disk_cache_size and not self.disk_cache_path:
            raise ValueError("disk_cache_size needs disk_cache_path, the folder for the blocks")
        if self.disk_cache_path and self.disk_cache_size is None:
            raise ValueError("disk_cache_path needs disk_cache_size, in bytes; 0 turns the tier off")
        return self


class CacheTransceiverConfig(Section):
    # All but GRPC mean NIXL.
    backend: Annotated[Literal["DEFAULT", "NIXL", "UCX", "GRPC"], _spelled("DEFAULT", "NIXL", "UCX", "GRPC")] = (
        "DEFAULT"
    )
    kv_transfer_timeout_ms: _Count = 60_000


class CudaGraphConfig(Section):
    enabled: bool = True
    batch_sizes: Annotated[tuple[_Count, ...], _ONE_OR_SEVERAL] = ()
    max_batch_size: _Whole = 0
    enable_padding: bool = True


DEFAULT_DRAFT_LEN = 4  # for drafters other than DFlash and DSpark, which have a block size
_Drafter = Literal["NGram", "SA", "DraftTarget", "Eagle3", "DFlash", "DSpark", "MTP"]
BLOCK_DRAFTERS = ("DFlash", "DSpark")
# The keys that override those in a DFlash or DSpark head's config.json, and the drafters that take each.
BLOCK_HEAD_KEYS = {
    "block_size": BLOCK_DRAFTERS,
    "mask_token_id": BLOCK_DRAFTERS,
    "target_layer_ids": BLOCK_DRAFTERS,
    "markov_rank": ("DSpark",),
    "markov_head_type": ("DSpark",),
}


class SpeculativeConfig(Section):
    decoding_type: Annotated[_Drafter, _spelled(*get_args(_Drafter), Eagle="Eagle3")]
    max_draft_len: _Count | None = None
    speculative_model: _Name | None = None
    eagle3_one_model: bool = True
    eagle3_layers_to_capture: tuple[int, ...] | None = None
    block_size: _Count | None = None
    mask_token_id: _Whole | None = None
    target_layer_ids: tuple[int, ...] | None = None
    markov_rank: _Whole | None = None
    markov_head_type: Literal["vanilla"] | None = None
    max_matching_ngram_size: Annotated[int, BeforeValidator(_not_a_switch), Field(lt=2**31)] | None = None
    use_rejection_sampling: bool = False
    adaptive: bool = True

    @property
    def has_model(self) -> bool:
        return self.decoding_type not in ("NGram", "SA")

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        size = self.max_matching_ngram_size
        if size is not None and size < 1 and (self.decoding_type, size) != ("SA", -1):
            raise ValueError("max_matching_ngram_size should be at least 1, or -1 with SA for no limit")
        return self

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        in_the_target = self.decoding_type == "MTP"
        if self.has_model and self.speculative_model is None and not in_the_target:
            raise ValueError(f"{self.decoding_type} needs speculative_model, a hub name or a folder")
        return self

    @model_validator(mode="after")
    def _takes_its_keys(self) -> Self:
        for key, drafters in BLOCK_HEAD_KEYS.items():
            if getattr(self, key) is not None and self.decoding_type not in drafters:
                raise ValueError(f"{key} is for {' and '.join(drafters)}, not {self.decoding_type}")
        return self


# The first three convert a bf16 model's weights at load. The others say how the checkpoint must be stored already.
_Quantization = Literal["fp8", "int8", "int4", "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4"]


class WorkerConfig(Section):
    """`context_servers` or `generation_servers`, with the worker keys of the top level merged in."""

    num_instances: _Whole = 1
    urls: Annotated[tuple[Annotated[_Name, AfterValidator(_address)], ...], _ONE_OR_SEVERAL] = ()
    dns: Annotated[_Name, AfterValidator(_address)] | None = None
    router: RouterConfig = RouterConfig()
    tensor_parallel_size: _Size = 1
    pipeline_parallel_size: _Size = 1
    moe_expert_parallel_size: Annotated[_Size | None, _UNSET_IF_AUTO] = None
    moe_tensor_parallel_size: Annotated[_Size | None, _UNSET_IF_AUTO] = None
    num_hosts: _Size = 1
    max_batch_size: _Count = 64
    max_num_tokens: _Count = 512
    max_seq_len: _Count | None = None
    max_input_len: Annotated[_Count | None, _UNSET_IF_OFF] = None
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool = False
    decode_pace_ms: _Whole | None = None
    guided_decoding_backend: Literal["llguidance", "xgrammar"] = "llguidance"
    quantization: Annotated[_Quantization | None, _spelled(*get_args(_Quantization)), _UNSET_IF_OFF] = None
    cuda_graph_config: CudaGraphConfig = CudaGraphConfig()
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cache_transceiver_config: CacheTransceiverConfig = CacheTransceiverConfig()
    speculative_config: SpeculativeConfig | None = None

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def ranks_per_host(self) -> int:
        """Each host runs this many consecutive ranks."""
        return self.ranks // self.num_hosts

    @property
    def parallel_sizes(self) -> tuple[int, int, int | None, int | None]:
        """The sizes, in the order that `sharding.shards` takes them."""
        return (
            self.tensor_parallel_size,
            self.pipeline_parallel_size,
            self.moe_expert_parallel_size,
            self.moe_tensor_parallel_size,
        )

    @model_validator(mode="before")
    @classmethod
    def _count_the_urls(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(urls := keys.get("urls"), list | tuple) and urls:
            return {"num_instances": len(urls)} | keys
        return keys

    @model_validator(mode="after")
    def _hosts_share_the_ranks(self) -> Self:
        if self.ranks % self.num_hosts:
            raise ValueError(
                f"num_hosts {self.num_hosts} should divide tensor_parallel_size times pipeline_parallel_size, "
                f"which is {self.ranks}"
            )
        return self

    @model_validator(mode="after")
    def _one_url_each(self) -> Self:
        if self.urls and len(self.urls) != self.num_instances:
            raise ValueError(f"num_instances is {self.num_instances}, but urls lists {len(self.urls)}")
        return self


class ConditionalDisaggConfig(Section):
    max_local_prefill_length: _Whole


class LatencyTargets(Section):
    ttft_ms: _Milliseconds | None = None
    tpot_ms: _Milliseconds | None = None
    max_pause_ms: _Milliseconds | None = None


class OtlpConfig(Section):
    otlp_traces_endpoint: Annotated[_Name, AfterValidator(_collector)] | None = None


ToolParser = Literal[
    "auto",
    "none",
    "hermes",
    "llama3",
    "granite",
    "mistral",
    "mistral_args",
    "qwen_xml",
    "pythonic",
    "harmony",
    "gemma4",
    "deepseek_v3",
    "deepseek_v31",
    "kimi_k2",
]
ReasoningParser = Literal["auto", "none", "think", "gemma4", "mistral"]
# Other servers' names for the same parsers.
_TOOL_PARSER_ALIASES = {
    **dict.fromkeys(("qwen", "qwen25", "qwen3", "smollm3"), "hermes"),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "qwen_xml"),
    **dict.fromkeys(("gpt_oss", "openai"), "harmony"),
    "llama3_json": "llama3",
    "llama4_pythonic": "pythonic",
}
_REASONING_ALIASES = {
    **dict.fromkeys(("qwen3", "qwen3_5", "deepseek_r1", "deepseek_v3", "kimi_k2"), "think"),
    **dict.fromkeys(("harmony", "gpt_oss", "openai_gptoss"), "auto"),  # the harmony tool parser reads reasoning too
}


LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


class ClusterConfig(Section):
    model: _Name = DEFAULT_MODEL
    revision: _Name | None = None
    served_model_name: Annotated[tuple[_Name, ...], _ONE_OR_SEVERAL] = ()
    hostname: _Name = "127.0.0.1"
    port: _Port = 8000
    grpc_port: _Port = 50051
    allowed_hosts: Annotated[tuple[Annotated[_Name, AfterValidator(_host_pattern)], ...], _ONE_OR_SEVERAL] = ()
    cors_origins: Annotated[tuple[Annotated[_Name, AfterValidator(_origin)], ...], _ONE_OR_SEVERAL] = ()
    schedule_style: Literal["context_first", "generation_first"] | None = None
    peer_reads: Literal["auto", "always", "never"] = "auto"
    max_retries: _Whole = 2
    max_pending_choices: _Count = 1024
    request_timeout_ms: _Count | None = None
    worker_wait_ms: _Whole = 30_000
    freeze_timeout_ms: _Count = 5_000
    drain_timeout_ms: _Whole = 20_000
    conditional_disagg_config: ConditionalDisaggConfig | None = None
    latency_targets: LatencyTargets = LatencyTargets()
    otlp_config: OtlpConfig = OtlpConfig()
    chat_template: str | None = None  # a path, or the template itself
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tool_parser: Annotated[ToolParser, _spelled(*get_args(ToolParser), **_TOOL_PARSER_ALIASES)] = "auto"
    reasoning_parser: Annotated[ReasoningParser, _spelled(*get_args(ReasoningParser), **_REASONING_ALIASES)] = "auto"
    logprobs_mode: LogprobsMode = "raw_logprobs"
    context_servers: WorkerConfig = WorkerConfig()
    generation_servers: WorkerConfig = WorkerConfig()
    # The keys that were given and have no effect here. Filled in by `parse_config`; not a key itself.
    ignored_keys: tuple[str, ...] = Field(default=(), exclude=True)

    @property
    def model_names(self) -> list[str]:
        """The names that requests may use. The first is the one that answers carry."""
        return list(self.served_model_name or [self.model])

    @property
    def max_input_len(self) -> int | None:
        """The most tokens in a prompt. Either role may come to prefill one, so the lower of their limits holds."""
        sections = (self.context_servers, self.generation_servers)
        return min((s.max_input_len for s in sections if s.max_input_len and (s.num_instances or s.dns)), default=None)

    @property
    def places_by_time(self) -> bool:
        """Whether the router chooses between ctx and gen for each prefill, which it does unless a key fixes that."""
        return self.conditional_disagg_config is None and self.schedule_style != "generation_first"

    @property
    def pulls_during_prefill(self) -> bool:
        """Whether gen is called together with ctx, and not after it."""
        return self.schedule_style != "context_first"

    def section(self, role: str) -> WorkerConfig:
        return {"ctx": self.context_servers, "gen": self.generation_servers}[role]

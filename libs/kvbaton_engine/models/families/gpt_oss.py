"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import dataclass, replace

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.family import Family, read_decoder, read_moe, read_window
from kvbaton_engine.models.ops import ClampedSwiglu, Experts, Tensor
from kvbaton_engine.models.rope import rope_section
from kvbaton_engine.weights.names import Rule, Split, Unstack, Vector

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class GptOss(Architecture):
    swiglu: ClampedSwiglu


def read(config: Config) -> GptOss:
    if config.get(rope_section(config)) is None:
        config = config.updated({"rope_parameters": _YARN})
    bias, window = config.flag("attention_bias"), read_window(config)
    common = read_decoder(config, qkv_bias=bias, output_bias=bias, window=window, slides=lambda layer: layer % 2 == 0)
    # Its softmax is over the picked experts' logits alone, which equals a softmax over all that is then renormalised.
    moe = read_moe(config, range(common.layers), common.intermediate_size)
    swiglu = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    return GptOss(**vars(replace(common, moe=moe)), swiglu=swiglu)


def tensors(arch: Architecture) -> list[Rule]:
    assert arch.moe
    rules: list[Rule] = []
    for part in ("gate_up_proj", "down_proj"):
        stack, each = f"experts.{part}", f"experts.{{}}.{part}"
        rules += [
            Unstack(stack, each, arch.moe.experts, transposed=True),  # in bf16
            Unstack(f"{stack}_blocks", each, arch.moe.experts),  # in MXFP4
            Unstack(f"{stack}_bias", each, arch.moe.experts, "bias"),
        ]
    return [*rules, Split("gate_up_proj", {"gate_proj": 1, "up_proj": 1}, arch.moe.intermediate_size)]


class GptOssDecoder(Decoder[Tensor]):
    arch: GptOss

    def attention(self, name: str, layer: int, normed: Tensor) -> Tensor:
        sinks = Vector.of(f"{name}.self_attn.sinks", self.shard.columns(self.arch.heads))
        return self.ops.attend(self.qkv(name, layer, normed), layer, self.attention_scale(), sinks=sinks)

    def mixture(self, normed: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        logits = self.ops.linear(normed, {f"{experts.name}.router": experts.count}, bias=True)
        experts = replace(experts, activation=self.arch.swiglu, bias=True)
        return self.plus(self.ops.moe(normed, experts, logits), residual)


FAMILY = Family("gpt_oss", ("GptOssForCausalLM",), read, GptOssDecoder, tensors, DEFAULTS)

"""The readers of files. Each gives something that can be used, or a SetupError."""

import json
import math
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from kvbaton.config import load_config
from kvbaton.config.source import as_overrides
from kvbaton.offline.batch.lines import read_lines
from kvbaton.setup_error import SetupError
from kvbaton.text.prompt_file import read_prompts
from kvbaton.text.tiktoken import from_tiktoken
from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.models.rope import frequencies
from kvbaton_engine.weights.checkpoint import Checkpoint
from support import families
from support.checkpoints import FAMILIES, SHAPE
from support.fuzzing.target import target

EXAMPLES = sorted(Path(__file__).parents[3].glob("examples/*.yaml"))
FP8 = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
INTEGERS = [
    {"quant_method": "awq", "version": "gemm", "group_size": 64},
    {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2", "dynamic": {"a": {"bits": 8, "sym": False}}},
    {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": {"weights": INT4}}},
]


@contextmanager
def file_of(name, data):
    with tempfile.TemporaryDirectory() as folder, suppress(SetupError):
        (path := Path(folder, name)).write_bytes(data)
        yield path


@target(
    *(path.read_bytes() for path in EXAMPLES),
    {"port": 1, "chat_template_kwargs": {"a": 1}, "kv_cache_config": {"max_tokens": 64}, "cuda_graph_config": None},
    {"context_servers": {"urls": ["a:1"], "model": "m"}, "model": "m", "served_model_name": ["a"]},
    words=["&a ", "*a", "<<: ", "!!set ", "!!binary ", "!!int ", "? ", ".inf", "2001-01-01", "~"],
)
def config_file(data):
    """And `serve` can hand what it has read to its children."""
    with file_of("config.yaml", data) as path:
        config = load_config(path)
        try:
            handed = load_config(overrides=as_overrides(config))
        except SetupError as error:
            raise AssertionError("a child would refuse the config") from error
        assert as_overrides(handed) == as_overrides(config)


@target(
    SHAPE | FAMILIES["llama"] | {"architectures": ["LlamaForCausalLM"], "quantization_config": {"quant_method": "fp8"}},
    SHAPE | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2, "layer_types": []},
    SHAPE
    | {
        "model_type": "qwen3",
        "quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": FP8}}},
    },
    *(SHAPE | {"model_type": "llama", "quantization_config": settings} for settings in INTEGERS),
    *(families.SHAPE | settings | {"model_type": name} for name, settings in families.SETTINGS.items()),
    words=["modelopt", "quant_algo", "rope_scaling", "text_config"],
)
def model_config(data):
    with file_of("config.json", data) as path:
        architecture = load_architecture(path.parent)
        assert architecture.digest
        assert all(map(math.isfinite, frequencies(architecture.rope, architecture.head_dim)))
        assert architecture.heads % architecture.kv_heads == 0


HEAD = {"block_size": 4, "mask_token_id": 7, "markov_rank": 8, "confidence_head_with_markov": True}
HEAD_TENSORS = {"embed_tokens.weight": (1, 1), "lm_head.weight": (SHAPE["vocab_size"], 1), "fc.weight": (1, 128)}


@target(
    SHAPE | HEAD | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 0]},
    SHAPE | {"architectures": ["DFlashDraftModel"], "dflash_config": HEAD | {"target_layer_ids": [0, 1]}},
    HEAD
    | {"speculators_model_type": "dspark", "aux_hidden_state_layer_ids": [0, 2]}
    | {"transformer_layer_config": SHAPE | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 9}},
    words=["is_causal", "sample_from_anchor", "draft_vocab_size", "output_multiplier", "markov_head_type"],
)
def block_head_config(data):
    with file_of("config.json", data) as path:
        save_file(
            {name: np.zeros(shape, "f2") for name, shape in HEAD_TENSORS.items()}, path.parent / "model.safetensors"
        )
        (model := path.parent / "target").mkdir()
        (model / "config.json").write_text(json.dumps(SHAPE | {"model_type": "qwen3"}))
        head = BlockHead.load(path.parent, model)
        assert 1 <= head.drafts <= head.block_size
        assert set(head.captured) <= {*range(SHAPE["num_hidden_layers"] + 1)}
        assert 0 <= head.mask_token_id < len(head.token_ids)


@target({"__metadata__": {}, "a": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}, words=["F32", "F16"])
def safetensors_header(data):
    with file_of("model.safetensors", len(data).to_bytes(8, "little") + data + bytes(16)) as path:
        checkpoint = Checkpoint(path.parent)
        assert all(len(tensor.read()) == tensor.size for tensor in checkpoint.tensors.values())
        checkpoint.check("a", (2, 2))
        assert checkpoint.bf16("a").shape == checkpoint.fp32("a").shape == (2, 2)


@target("YQ== 0\nYg== 1\nYWI= 2\n")
def tiktoken_list(data):
    with file_of("tiktoken.model", data) as path:
        tokenizer = from_tiktoken(path, {})
        assert sorted(tokenizer.get_vocab().values()) == list(range(tokenizer.get_vocab_size()))


@target(
    {"messages": [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "content": "b"}]},
    {"turns": ["a", "b"], "prompt": "a"},
    "One\n\nTwo\n",
)
def prompt_file(data):
    with file_of("prompts.txt", data) as path:
        for prompt in read_prompts(path):
            assert any(role == "user" and content.strip().encode() for role, content in prompt.messages)


@target(
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "seed": 1, "stream": False}},
    {"custom_id": 1, "url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "a"}]}},
)
def batch_file(data):
    """Each line is a request with a seed, or says what is wrong with it."""
    with file_of("batch.jsonl", data) as path:
        for line in read_lines(path, 0):
            json.loads(line.custom_id)
            assert line.error_message.encode() if line.error_code else json.loads(line.body)["seed"] is not None

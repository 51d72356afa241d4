"""A model's shards on the native kernels, as threads that are linked in memory: many splits, and no start-up."""

from dataclasses import replace

import numpy as np
import pytest

from kvbaton.model.sharding import shards, tensor_sizes
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import load_architecture
from support.answers import ids
from support.checkpoints import make_checkpoint
from support.native import assert_same_bits, backend, stale_cache
from support.thread_links import on_threads

# No width is a whole number of panels for any rank, and the vocabulary divides among none.
SHAPE = {"hidden_size": 96, "head_dim": 16, "num_attention_heads": 6, "num_hidden_layers": 3, "vocab_size": 1009}
MODELS = {
    "llama": {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"num_key_value_heads": 1, "hidden_size": 70},
    "qwen3": {"num_key_value_heads": 2, "hidden_size": 70},
}
PASSES = [
    [Span(ids(11, 0), 0, [[2, 0]], 0)],
    [Span(ids(3, 1), 11, [[2, 0]], 2), Span(ids(7, 2), 0, [[1]], 1)],
    [Span([5], 14, [[2, 0]], 1)],
]
CAPTURED = (0, 2, 3)


def run_split(folder, tensor_size, stages, capture, quantize=None):
    """All that rank 0 gives in each pass, and each rank's shard with its cache."""
    arch = load_architecture(folder, quantize)
    split = shards(arch, tensor_size, stages)

    def run(links):
        kv = stale_cache(24, 8, len(links.shard.layers(arch)), len(links.shard.kv_heads(arch)), arch.head_dim)
        model, results = backend(threads=1).load(folder, arch, [kv], 16, lambda _: None, capture, links), []
        for spans in PASSES:
            model.run(spans)
            if links.shard.rank == 0:
                results += [model.result(name) for name in ("logits", *(f"hidden.{layer}" for layer in capture))]
        return results, kv

    ranks = on_threads(run, split)
    return ranks[0][0], [(shard, kv) for shard, (_, kv) in zip(split, ranks, strict=True)]


@pytest.mark.parametrize("family", MODELS)
def test_every_split_gives_the_bits_of_the_whole_model(family, tmp_path):
    folder = make_checkpoint(tmp_path, family, **SHAPE | MODELS[family])
    arch = load_architecture(folder)
    for capture, stages, quantize in (((), 2, None), (CAPTURED, 3, None), (CAPTURED, 1, "fp8"), ((), 2, "int4")):
        expected, [(_, whole)] = run_split(folder, 1, 1, capture, quantize)
        assert all(np.isfinite(result).all() for result in expected)
        for size in tensor_sizes(arch):
            results, caches = run_split(folder, size, stages, capture, quantize)
            for result, same in zip(results, expected, strict=True):
                assert_same_bits(result, same)
            for shard, kv in caches:
                assert np.array_equal(kv, whole[:, shard.layers(arch)][:, :, :, shard.kv_heads(arch)])


def test_a_rank_loads_only_its_shard(tmp_path, monkeypatch):
    model = make_checkpoint(tmp_path / "model", vocab_size=49152)  # so that padding to whole panels counts for little
    sizes = {}
    for split in ((1, 1), (2, 2)):
        monkeypatch.setenv("KVBATON_CACHE", str(cache := tmp_path / str(split)))
        run_split(model, *split, ())
        sizes[split] = [file.stat().st_size for file in cache.glob("*.weights")]
    assert sizes[2, 2] == pytest.approx([sum(sizes[1, 1]) / 4] * 4, rel=0.02)


def test_a_split_that_cannot_work_is_refused_with_the_sizes_that_would(smol):
    arch = load_architecture(smol)
    with pytest.raises(SetupError, match=r"tensor_parallel_size 2 .* 9 attention heads and 3 KV .* can: 1, 3, 9$"):
        shards(arch, 2, 1)
    with pytest.raises(SetupError, match=r"pipeline_parallel_size 31 .* from 1 to 30"):
        shards(arch, 1, 31)
    assert tensor_sizes(replace(arch, heads=28, kv_heads=4)) == [1, 2, 4, 28]  # 7 ranks would each straddle two

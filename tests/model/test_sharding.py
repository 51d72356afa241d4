"""How the ranks of a stage share a model's experts."""

from dataclasses import replace
from itertools import chain

import pytest

from kvbaton.config import load_config
from kvbaton.model.architecture import Moe
from kvbaton.model.sharding import expert_sizes, shards
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.registry import read_architecture

DENSE = read_architecture(
    {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "hidden_size": 128,
        "intermediate_size": 256,
        "vocab_size": 1000,
    }
)
MIXTURE = replace(DENSE, moe=Moe(layers=(0, 1), experts=6, top_k=2, intermediate_size=50))


def split(arch, tensor, expert, expert_tensor):
    sizes = {"tensor": tensor, "moe_expert": expert, "moe_tensor": expert_tensor}
    config = load_config(None, [f"{kind}_parallel_size={size}" for kind, size in sizes.items() if size])
    return shards(arch, *config.generation_servers.parallel_sizes)


@pytest.mark.parametrize(
    ("given", "expected"),
    [((None, None), (1, 4)), ((2, None), (2, 2)), ((None, 1), (4, 1)), ((1, -1), (1, 4)), ((2, 2), (2, 2))],
)
def test_either_size_settles_the_other_and_the_default_is_tensor_parallelism(given, expected):
    assert {(shard.expert_size, shard.expert_tensor_size) for shard in split(MIXTURE, 4, *given)} == {expected}


@pytest.mark.parametrize("tensor_size", [1, 2, 4, 8])
def test_each_output_of_each_expert_is_on_one_rank_of_each_stage(tensor_size):
    for size in expert_sizes(MIXTURE, tensor_size):
        held = [
            [(shard.stage, expert, column) for expert in shard.experts(6) for column in range(cut.start, cut.stop)]
            for shard in shards(MIXTURE, tensor_size, 2, size)
            for cut in [shard.expert_columns(50)]
        ]
        assert all(held)
        assert sorted(chain(*held)) == [(s, e, c) for s in range(2) for e in range(6) for c in range(50)]


@pytest.mark.parametrize("given", [(1, None), (None, 1), (1, 1)])
def test_a_dense_model_accepts_sizes_of_one(given):
    assert split(DENSE, 4, *given) == split(DENSE, 4, None, None)


@pytest.mark.parametrize(
    ("arch", "sizes", "complaint"),
    [
        (DENSE, (2, 2, None), "^moe_expert_parallel_size 2 .* no experts; only 1 works$"),
        (DENSE, (2, None, 2), "^moe_tensor_parallel_size 2 .* no experts"),
        (MIXTURE, (1, 2, None), "^moe_expert_parallel_size 2 .* tensor_parallel_size 1; .* can: 1 x 1$"),
        (MIXTURE, (4, None, 3), "^moe_tensor_parallel_size 3 .* can: 1 x 4, 2 x 2, 4 x 1$"),
        (MIXTURE, (4, None, 8), "^moe_tensor_parallel_size 8 "),
        (MIXTURE, (4, 1, 1), "^moe_expert_parallel_size 1 with moe_tensor_parallel_size 1 "),
        (MIXTURE, (8, 8, None), " 6 experts .* can: 1 x 8, 2 x 4, 4 x 2$"),
        (replace(MIXTURE, moe=replace(MIXTURE.moe, intermediate_size=2)), (4, None, None), "can: 2 x 2, 4 x 1$"),
    ],
)
def test_sizes_that_cannot_work_are_refused_with_those_that_would(arch, sizes, complaint):
    with pytest.raises(SetupError, match=complaint):
        split(arch, *sizes)

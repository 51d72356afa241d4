"""Two tokens whose logits differ only by the rounding of their sums. Any change in an order of sums would show."""

from pathlib import Path

import yaml

from support.answers import FOUR_LETTERS, assert_handed_off, ids, one_by_one, together, total
from support.checkpoints import make_checkpoint
from support.cluster import Cluster
from support.fp8 import make_fp8_checkpoint
from support.heads import make_head

EXAMPLE = Path(__file__).parents[2] / "examples/prefill_fleet_tp_decode.yaml"
RIVALS = 110, 990  # the first rank's and the last's
TIED = [{"prompt": ids(10 + 5 * seed, seed), "max_tokens": 10, "ignore_eos": True} for seed in range(12)]
OTHERS = [
    {"prompt": ids(30, "letters"), "max_tokens": 20, "logit_bias": FOUR_LETTERS},
    {"prompt": ids(50, "grammar"), "max_tokens": 20, "logit_bias": FOUR_LETTERS, "guided_regex": "[a-d]{12}"},
]


def plant_tie(folder):
    """Makes the two halves of the residual stream equal, and the rivals' rows the same but for a swap of halves."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "model.norm.weight", "embed_tokens.weight")):
            first, second = tensor.chunk(2, dim=1 if "embed" in name else 0)
            second.copy_(first)
    head = tensors["lm_head.weight"]
    head[RIVALS[0]] *= 40 * 0.5 ** (torch.arange(head.shape[1]) % 12)  # of many sizes, so that the sums are rounded
    head[RIVALS[1]] = head[RIVALS[0]].roll(head.shape[1] // 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_four_ctx_and_a_tp4_gen_with_eagle3_and_fp8_always_give_the_plain_workers_answer(tmp_path):
    bf16 = plant_tie(make_checkpoint(tmp_path / "bf16", "qwen3"))  # it has two KV heads, so each is replicated
    model = make_fp8_checkpoint(bf16, tmp_path / "model", "qwen", kv_scales=True)
    config = yaml.safe_load(EXAMPLE.read_text()) | {"max_seq_len": 512}
    config["kv_cache_config"] = {"dtype": config["kv_cache_config"]["dtype"]}
    config["speculative_config"] |= {"speculative_model": make_head(tmp_path / "head"), "adaptive": False}
    bits = {key: config[key] for key in ("kv_cache_config", "guided_decoding_backend")}
    with Cluster(model, bits | {"context_servers": {"num_instances": 0}}) as plain:
        expected = one_by_one(plain, TIED + OTHERS)

    tops = [pick for r in expected for pick in zip(r.choices[0].tokens, r.choices[0].top_logprobs, strict=True)]
    near_ties = [token for token, top in tops if 0 < max(top.values()) - min(top.values()) < 1e-4]
    assert len(set(near_ties)) == 2  # each rival wins some

    with Cluster(model, config) as cluster:
        for _ in range(2):
            assert together(cluster, TIED + OTHERS) == expected
        assert one_by_one(cluster, TIED[:3]) == expected[:3]
        assert_handed_off(cluster)
        assert total(cluster, "draft_tokens_accepted") > 0
        assert [len(worker["pids"]) for worker in cluster.workers()] == [1, 1, 1, 1, 4]
        assert sum(worker["prompt_tokens_computed"] > 0 for worker in cluster.workers()) > 1

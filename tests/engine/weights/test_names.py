"""A family's rules find each plain tensor, and its scales, in any layout."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from kvbaton.model.sharding import Columns
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.native.packing import matrix
from kvbaton_engine.backends.native.weight_cache import load_weights
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.disk_cache import identified
from kvbaton_engine.weights.names import Ignore, Rename, Split, Unstack
from kvbaton_engine.weights.registry import format_of, held_bytes, joint_format, read_fp32
from support.fp8 import quantized, spread

EXPERTS, WIDTH, HIDDEN = 3, 200, 264  # so the up projection begins inside a block of scales
MLP = "model.layers.0.mlp"
RULES = (
    Ignore("vision_tower"),
    Rename("language_model.model", "model"),
    Rename("mlp.gate", "mlp.router"),
    Unstack("experts.gate_up_proj", "experts.{}.gate_up_proj", EXPERTS),
    Split("gate_up_proj", {"gate_proj": WIDTH, "up_proj": WIDTH}),
)
STACK = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()


def saved(folder, tensors, quantization="", rules=RULES):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(folder, quantization, rules)


def assert_holds(checkpoint, stack):
    for expert, fused in enumerate(stack):
        for part, expected in zip(("gate_proj", "up_proj"), fused.float().chunk(2), strict=True):
            name = f"{MLP}.experts.{expert}.{part}.weight"
            held_as = joint_format(checkpoint, {name: WIDTH}, HIDDEN)
            np.testing.assert_array_equal(read_fp32(checkpoint, name), expected)
            whole, shard = (held_as.read(checkpoint, name, rows) for rows in (range(WIDTH), range(50, 130)))
            for whole_plane, shard_plane in zip(whole, shard, strict=True):
                np.testing.assert_array_equal(shard_plane, whole_plane[50:130])


@pytest.mark.parametrize(
    "tensors",
    [
        {f"{MLP}.experts.gate_up_proj": STACK},
        {f"language_model.{MLP}.experts.gate_up_proj.weight": STACK.float()},
        {f"{MLP}.experts.{expert}.gate_up_proj.weight": fused for expert, fused in enumerate(STACK)},
    ],
    ids=["stacked", "prefixed", "one by one"],
)
def test_one_list_of_rules_reads_each_layout(tmp_path, tensors):
    checkpoint = saved(tmp_path, tensors)
    with identified(checkpoint, lambda _: None):  # each read is then verified by its pieces' checksums
        assert_holds(checkpoint, STACK)


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("sharing", ["block", "channel", "tensor", "scalar"])
def test_scales_follow_their_rows(tmp_path, sharing, stacked):
    bits, scales = zip(*(quantized(fused * 2**expert, sharing) for expert, fused in enumerate(STACK)), strict=True)
    if stacked:
        stores = {f"{MLP}.experts.gate_up_proj": (torch.stack(bits), torch.stack(scales))}
    else:
        stores = {f"{MLP}.experts.{e}.gate_up_proj.weight": (bits[e], scales[e]) for e in range(EXPERTS)}
    tensors = {name + end: pair[i] for name, pair in stores.items() for i, end in enumerate(("", "_scale_inv"))}
    assert_holds(saved(tmp_path, tensors), [b.float() * spread(s, b.shape) for b, s in zip(bits, scales, strict=True)])


def test_a_fused_bias_is_split_with_its_weight(tmp_path):
    checkpoint = saved(tmp_path, {f"{MLP}.gate_up_proj.bias": torch.arange(2.0 * WIDTH)})
    assert checkpoint.fp32(f"{MLP}.up_proj.bias").tolist() == list(range(WIDTH, 2 * WIDTH))


@pytest.mark.parametrize(("quantization", "row_bytes"), [("", 2 * HIDDEN), ("fp8 at load", HIDDEN + 4)])
def test_memory_counts_each_expert_once_and_routers_stay_in_bf16(tmp_path, quantization, row_bytes):
    tensors = {f"{MLP}.experts.gate_up_proj": STACK, f"{MLP}.gate.weight": STACK[0, :EXPERTS]}
    checkpoint = saved(tmp_path, tensors | {"model.vision_tower.fc.weight": STACK[0]}, quantization)
    assert format_of(checkpoint, f"{MLP}.router.weight").name == "bf16"
    assert held_bytes(checkpoint) == EXPERTS * (2 * WIDTH * row_bytes + 2 * HIDDEN)


def test_the_same_files_under_other_rules_are_packed_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_CACHE", str(tmp_path / "cache"))
    saved(tmp_path, {"fused.weight": STACK[0]})
    for parts in ({"a": WIDTH, "b": WIDTH}, {"b": WIDTH, "a": WIDTH}):
        checkpoint = Checkpoint(tmp_path, rules=[Split("fused", parts)])
        load_weights(
            checkpoint, [matrix(checkpoint, (("a.weight", Columns.of(WIDTH)),), HIDDEN, False)], lambda _: None
        )
    assert len(list((tmp_path / "cache").glob("*.weights"))) == 2


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({"experts.gate_up_proj": STACK[:2]}, r"gate_up_proj has shape \(2, 400, 264\), .* 3 matrices"),
        ({"experts.gate_up_proj": STACK[:, 1:]}, r"gate_up_proj has shape \(399, 264\), .* 400 rows"),
        ({"experts.gate_up_proj": STACK[..., 1:]}, r"\(from .*experts.gate_up_proj\) .* implies \(200, 264\)"),
        ({"experts.gate_up_proj": STACK, "experts.0.up_proj.weight": STACK[0]}, "both hold .*0.up_proj.weight"),
        ({"experts.gate_up_proj": STACK.to(torch.float8_e4m3fn)}, "is FP8, but has no .*gate_up_proj_scale"),
        ({"gate_up_proj.weight": STACK[0]}, "has no tensor .*experts.0.up_proj.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_its_stored_name(tmp_path, tensors, complaint):
    checkpoint = saved(tmp_path, {f"{MLP}.{name}": tensor.contiguous() for name, tensor in tensors.items()})
    with pytest.raises(SetupError, match=complaint):
        joint_format(checkpoint, {f"{MLP}.experts.0.up_proj.weight": WIDTH}, HIDDEN)

"""A block head is read from its own config, and `kvbaton check` refuses by name one that does not fit."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.cli.check import check
from kvbaton.config import WorkerConfig, parse_config
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.worker import preflight
from kvbaton_engine.worker.plan import plan_worker
from support.answers import ids
from support.block_heads import LAYOUTS, MASK, dflash, dspark, make_block_head
from support.cluster import run_kvbaton
from support.drafting import Worker, job
from support.tiny_tokenizer import VOCAB_SIZE


def checked(model, drafter):
    return check(parse_config({"model": str(model), "port": 0, "grpc_port": 0, **drafter}))


@pytest.mark.parametrize(("layout", "drafts"), [*zip(LAYOUTS, [6, 5, 6, 6], strict=True)])
def test_unset_keys_come_from_the_head(tiny, tmp_path, layout, drafts):
    drafter = dspark(make_block_head(tmp_path, tiny, layout, captured=(1, 2), block_size=6))
    assert checked(tiny, drafter).startswith("# Valid:")
    plan = plan_worker(tiny, WorkerConfig(**drafter))
    assert (plan.captured, plan.limits.max_drafts, plan.limits.draft_slots) == ((1, 2), drafts, 6)


def test_the_backend_is_told_how_many_drafts_a_block_gives(tiny, tmp_path, monkeypatch):
    """It has a CUDA graph for a step that verifies them all."""
    choose, told = preflight.choose, []
    monkeypatch.setattr(preflight, "choose", lambda config, *rest: told.append(config) or choose(config, *rest))
    head = make_block_head(tmp_path, tiny, "z-lab", block_size=16)
    for keys in ({}, {"max_draft_len": 3}):
        preflight.prepare_worker(tiny, WorkerConfig(**dflash(head, **keys)), 1, 1)
    assert [config.speculative_config.max_draft_len for config in told] == [15, 3]


@pytest.mark.parametrize(
    "keys", [{"block_size": 6}, {"mask_token_id": MASK + 1}, {"target_layer_ids": [1, 0]}, {"markov_rank": 0}], ids=str
)
def test_a_key_drafts_as_it_would_in_the_heads_config(tiny, tmp_path, keys):
    def drafts(drafter):
        worker = Worker(tiny, drafter)
        worker.run([job(0, ids(9, 0), max_tokens=12)])
        return worker.tokens()

    head = make_block_head(tmp_path / "head", tiny, confidence=False)
    edited = make_block_head(tmp_path / "edited", tiny, confidence=False)
    (edited / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | keys))
    assert drafts(dspark(head, **keys)) == drafts(dspark(edited)) != drafts(dspark(head))


@pytest.mark.parametrize(
    ("layout", "nested", "drafts", "causal_layers"),
    [
        ("z-lab", {}, 3, set()),
        ("z-lab", {"shift_label": True}, 4, set()),
        ("specforge", {"shift_label": False}, 3, set()),
        ("deepspec", {"dspark_bonus_anchor": True}, 3, set()),
        ("z-lab", {"causal": True}, 3, {0, 1}),
        ("z-lab", {"causal_head": True}, 3, {0, 1}),
        ("z-lab", {"causal_head": True, "is_causal": False}, 3, set()),
    ],
    ids=str,
)
def test_other_names_for_the_alignment_and_causality_are_honoured(
    tiny, tmp_path, layout, nested, drafts, causal_layers
):
    file = make_block_head(tmp_path, tiny, layout) / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"dflash_config": config.get("dflash_config", {}) | nested}))
    head = BlockHead.load(tmp_path, tiny)
    assert (head.drafts, head.causal_layers) == (drafts, causal_layers)


def test_a_markov_rank_of_0_also_leaves_out_a_confidence_head_that_reads_it(tiny, head):
    assert BlockHead.load(head, tiny).confidence
    assert not BlockHead.load(head, tiny, markov_rank=0).confidence


@pytest.mark.parametrize(
    ("made", "keys", "message"),
    [
        ({"layer": {"hidden_size": 32}}, {}, "hidden_size is 32, but the target's is 64"),
        ({"layer": {"vocab_size": 320}}, {}, f"vocab_size is 320, but the target's is {VOCAB_SIZE}"),
        ({"num_target_layers": 36}, {}, "num_target_layers is 36, but the target's is 2"),
        ({"captured": (0, 3)}, {}, r"target_layer_ids is \[-1, 2\], but must list .* from -1 to 1"),
        ({"layout": "speculators", "captured": (0, 3)}, {}, r"aux_hidden_state_layer_ids is \[0, 3\]"),
        ({}, {"target_layer_ids": [0]}, "fc.weight takes 128 inputs, but target_layer_ids gives 1"),
        ({}, {"mask_token_id": VOCAB_SIZE}, "mask_token_id"),
        ({"mask_token_id": None}, {}, "mask_token_id"),
        ({"layout": "z-lab"}, {"block_size": 1}, "block_size"),
        ({"layout": "z-lab"}, {"max_draft_len": 4}, "max_draft_len is 4, but a block_size of 4 gives only 3"),
        ({}, {"markov_rank": 256}, "markov_rank is 256, but the head's is 24"),
        ({}, {"decoding_type": "DFlash"}, "its decoding_type is DSpark, not DFlash"),
        ({"markov_head_type": "gated"}, {}, r"markov_head_type \(gated\)"),
        ({"markov_head_type": "rnn"}, {}, r"markov_head_type \(rnn\)"),
        ({"architectures": ["DFlash2DraftModel"]}, {}, "architecture DFlash2DraftModel is not supported"),
        ({"layout": "speculators", "speculators_model_type": "eagle3"}, {}, "speculators_model_type is eagle3"),
        ({"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ({"logit_scale": 0.5}, {}, "logit_scale"),
        ({"dflash_config": {"attention_value_scale": 0.5}}, {}, "attention_value_scale"),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 9}}, {}, "use_swa"),
        ({"layout": "z-lab", "markov_rank": 24}, {}, "has markov_head.markov_w1.weight, but .* no markov_rank"),
        ({"num_hidden_layers": 1}, {}, "no use for: layers.1.input_layernorm.weight and 10 more"),
        ({"layer": {"hidden_act": "gelu"}}, {}, r"hidden_act \(gelu\)"),
        ({"layer": {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3}}, {}, "less than block_size"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tiny, tmp_path, made, keys, message):
    with pytest.raises(SetupError, match=f"speculative_model .*{message}"):
        checked(tiny, dspark(make_block_head(tmp_path, tiny, **made), **keys))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d2t": None}, "draft_vocab_size 300 needs a tensor d2t"),
        ({"lm_head.weight": None}, f"draft_vocab_size is 300, but lm_head.weight has {VOCAB_SIZE} rows"),
        ({"markov_head.markov_w2.weight": torch.zeros(VOCAB_SIZE, 24)}, "markov_w2.weight .* has shape"),
        ({"confidence_head.proj.bias": None}, "no tensor confidence_head.proj.bias"),
        ({"layers.1.self_attn.k_norm.weight": None}, "no tensor layers.1.self_attn.k_norm.weight"),
        ({"candidate_selector.proj.weight": torch.zeros(1)}, "no use for: candidate_selector.proj.weight$"),
        ({"fc.bias": torch.zeros(64), "layers.0.self_attn.attention_sink_bias": torch.zeros(4)}, "fc.bias and 1 more"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tiny, tmp_path, changes, message):
    file = make_block_head(tmp_path, tiny, "speculators", draft_vocab_size=300) / "model.safetensors"
    save_file({name: t.clone() for name, t in (load_file(file) | changes).items() if t is not None}, file)
    with pytest.raises(SetupError, match=f"speculative_model .*{message}"):
        checked(tiny, dspark(tmp_path))


def test_tensors_that_change_no_draft_are_let_be(tiny, tmp_path):
    file = make_block_head(tmp_path, tiny, "speculators", draft_vocab_size=300) / "model.safetensors"
    spare = ("verifier_norm.weight", "rotary_emb.inv_freq", "layers.0.self_attn.k_scale")
    save_file({name: t.clone() for name, t in load_file(file).items()} | {name: torch.ones(1) for name in spare}, file)
    assert checked(tiny, dspark(tmp_path, markov_rank=0)).startswith("# Valid:")


def test_a_mask_with_its_own_embedding_is_refused(tiny, tmp_path):
    torch.save(torch.zeros(64), make_block_head(tmp_path, tiny, "z-lab") / "mask_embedding.pt")
    with pytest.raises(SetupError, match=r"mask_embedding\.pt"):
        checked(tiny, dflash(tmp_path))


@pytest.mark.parametrize("command", ["check", "serve"])
def test_an_ordinary_model_is_not_taken_for_a_head(tiny, command):
    setting = f"--set=speculative_config={{decoding_type: DSpark, speculative_model: {tiny}}}"
    result = run_kvbaton(command, tiny, "--set=port=0", "--set=grpc_port=0", setting)
    assert result.returncode == 1
    assert "architecture LlamaForCausalLM is not supported; kvbaton runs Qwen3DSparkModel" in result.stderr
    assert "Traceback" not in result.stderr

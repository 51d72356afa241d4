"""Published heads load as they are, and one that does not fit is refused by the name of the field."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.setup_error import SetupError
from kvbaton_engine.models.head import Head
from support.heads import make_head, unroll_natively
from support.tiny_tokenizer import VOCAB_SIZE


def logits(head):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(6, len(head.captured) * head.captured_width, generator=generator)
    return unroll_natively(head, torch.randint(VOCAB_SIZE, (7,), generator=generator), hidden, steps=2)


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def test_the_same_weights_give_the_same_logits_in_either_layout_and_from_a_pickle(deep, tmp_path):
    folders = [make_head(tmp_path / name, name, captured=None) for name in ("speculators", "original")]
    pickled = make_head(tmp_path / "pickled", "original", captured=None)
    tensors = {
        k: t.float() if t.is_floating_point() else t for k, t in load_file(pickled / "model.safetensors").items()
    }
    torch.save(tensors, pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()

    first, *others = (logits(Head.load(folder, deep)) for folder in [*folders, pickled])
    assert all(torch.equal(first, other) for other in others)


def test_d2t_is_an_offset(tiny, head):
    mask = load_file(head / "model.safetensors")["t2d"]
    assert Head.load(head, tiny).token_ids.tolist() == mask.nonzero().flatten().tolist()


def test_a_head_may_have_the_whole_vocabulary(tiny, tmp_path):
    head = Head.load(make_head(tmp_path, draft_vocab_size=VOCAB_SIZE), tiny)
    assert head.token_ids.tolist() == list(range(VOCAB_SIZE))


def test_a_head_uses_its_own_embedding_and_else_the_targets(tiny, head, tmp_path):
    embedding = load_file(tiny / "model.safetensors")["model.embed_tokens.weight"]
    borrowed, own = logits(Head.load(head, tiny)), make_head(tmp_path, norm_before_residual=True)
    for table, same in [(embedding, True), (embedding.roll(1, 0), False)]:
        edit_tensors(own, **{"embed_tokens.weight": table})
        assert torch.equal(logits(Head.load(own, tiny)), borrowed) == same


def test_a_head_may_be_narrower_than_its_target(tiny, tmp_path):
    folder = make_head(tmp_path, layer={"hidden_size": 32}, embedding=True, target_hidden_size=64)
    assert logits(Head.load(folder, tiny)).isfinite().all()


@pytest.mark.parametrize(
    ("layout", "in_config", "setting", "inputs"),
    [
        ("original", None, None, (2, 4, 5)),
        ("original", None, (1, 3, 4), (2, 4, 5)),
        ("original", (1, 3, 8), None, (1, 3, 8)),
        ("speculators", (0, 3, 8), None, (0, 3, 8)),
        ("speculators", (0, 3, 8), (7, 0, 5), (1, 6, 8)),
    ],
)
def test_which_layers_are_captured(deep, tmp_path, layout, in_config, setting, inputs):
    assert Head.load(make_head(tmp_path, layout, in_config), deep, setting).captured == inputs


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ({"layer": {"hidden_size": 32}}, "hidden_size is 32, but the target's is 64"),
        ({"layer": {"hidden_size": 32}, "target_hidden_size": 64}, " hidden_size is 32"),
        ({"target_hidden_size": 128}, "target_hidden_size is 128"),
        ({"layer": {"vocab_size": 32000}}, f"vocab_size is 32000, but the target's is {VOCAB_SIZE}"),
        ({"captured": (0, 1, 3)}, r"eagle_aux_hidden_state_layer_ids is \[0, 1, 3\]"),
        ({"captured": None}, "default of eagle3_layers_to_capture"),
        ({"speculators_model_type": "mlp"}, "speculators_model_type is mlp"),
        ({"layer": {"hidden_act": "gelu"}}, r"hidden_act \(gelu\)"),
    ],
)
def test_a_head_for_another_model_is_refused(tiny, tmp_path, made, message):
    with pytest.raises(SetupError, match=f"speculative_model .*{message}"):
        Head.load(make_head(tmp_path, **made), tiny)


@pytest.mark.parametrize(
    ("setting", "message"),
    [((0,), "fc.weight takes 128 inputs, but eagle3_layers_to_capture gives 1"), ((0, 2), "from 0 to 1"), ((), "must")],
)
def test_layers_to_capture_must_fit(tiny, head, setting, message):
    with pytest.raises(SetupError, match=message):
        Head.load(head, tiny, setting)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d2t": None}, "draft_vocab_size 500 needs a tensor d2t"),
        ({"d2t": torch.full((500,), VOCAB_SIZE - 100)}, "d2t must map"),
        ({"d2t": -torch.arange(500)}, "d2t must map"),
        ({"lm_head.weight": torch.zeros(400, 64)}, "draft_vocab_size is 500, but lm_head.weight has 400 rows"),
        ({"layers.0.mlp.up_proj.weight": torch.zeros(8, 64)}, "up_proj.weight .* has shape"),
        ({"norm.weight": None}, "no tensor norm.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tiny, tmp_path, changes, message):
    edit_tensors(make_head(tmp_path), **changes)
    with pytest.raises(SetupError, match=message):
        logits(Head.load(tmp_path, tiny))


def test_an_ordinary_model_is_not_taken_for_a_head(tiny):
    with pytest.raises(SetupError, match="not an EAGLE-3 head"):
        Head.load(tiny, tiny)


def test_a_pickle_with_more_than_tensors_is_refused(tiny, tmp_path):
    (make_head(tmp_path) / "model.safetensors").unlink()
    torch.save({"fc.weight": json.JSONDecoder}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="holds more than tensors"):
        Head.load(tmp_path, tiny)


@pytest.mark.parametrize("file", ["head/pytorch_model.bin", "target/model.safetensors"])
def test_a_change_to_a_pickle_or_to_the_borrowed_embedding_is_noticed(tiny, tmp_path, file):
    target, folder = shutil.copytree(tiny, tmp_path / "target"), make_head(tmp_path / "head")
    edit_tensors(folder, **{"embed_tokens.weight": None})
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    head = Head.load(folder, target)
    shutil.copy2(tmp_path / file, tmp_path / "new").replace(tmp_path / file)
    with pytest.raises(SetupError, match=f"{file} changed while"):
        logits(head)

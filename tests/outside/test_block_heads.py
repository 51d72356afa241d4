"""Our block drafts against those of the `dflash`, `specforge` and `speculators` packages: `make test-block-heads`.

Each package makes a random head and saves it, and our engine serves that folder. For every proposal, the package then
gets the same text, with the target's states from transformers, and must give each draft the same distribution. So the
layout, the captured layers, the alignment and the Markov head's inputs are all the package's own.
"""

from unittest import mock

import dflash.model
import numpy as np
import pytest
import torch
from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel
from specforge.modeling import draft as specforge
from speculators.models.dflash import core as speculators_dflash
from speculators.models.dspark import core as speculators_dspark
from transformers import AutoModelForCausalLM, Qwen3Config

from support.answers import ids
from support.block_heads import LAYER, MASK, dspark
from support.checkpoints import make_checkpoint
from support.drafting import Worker, job
from support.tiny_tokenizer import VOCAB_SIZE

TARGET_LAYERS, BLOCK_SIZE = 6, 5
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 12}


class Target:
    def __init__(self, folder):
        self.folder, self.model = folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def states(self, tokens):
        return self.model(tokens, output_hidden_states=True).hidden_states


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(make_checkpoint(tmp_path_factory.mktemp("target"), "qwen3", num_hidden_layers=TARGET_LAYERS))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def layer_config(**keys):
    return Qwen3Config(**LAYER | {"hidden_size": 64, "vocab_size": VOCAB_SIZE} | keys)


def save_randomised(model, folder):
    """With weights large enough that each of them matters. The model keeps them, and computes in fp32."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.requires_grad:  # the others are the target's
            noise = torch.randn(weight.shape, generator=generator)
            gain = 4 if "markov_w1" in name else 1
            weight.copy_((1 + 0.2 * noise if weight.ndim == 1 else gain * noise / weight.shape[1] ** 0.5).bfloat16())
    model.save_pretrained(folder, state_dict=in_bf16(model.state_dict()))
    return model.eval()


def in_bf16(tensors):
    return {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def served_proposals(target, head):
    """Each whole proposal of one answer, after the text that it follows."""
    # These keys make proposals carry their distributions and confidences.
    worker = Worker(target.folder, dspark(head, use_rejection_sampling=True, adaptive=True), max_num_tokens=16)
    worker.runner.speculation.adaptive = None  # so that none is cut short
    (answer,) = worker.run([job("job", ids(21, 0), max_tokens=24, temperature=1)])
    whole = answer.max_length - BLOCK_SIZE
    return [(answer.tokens[:length], drafts) for (_, _, length), drafts in worker.drafts.items() if length < whole]


def assert_same_drafts(target, head, theirs):
    """`theirs(tokens, anchor)` gives logits [draft, token id], and each draft's confidence or None."""
    errors = []
    for text, proposal in served_proposals(target, head):
        tokens = torch.tensor([[*text, *proposal.tokens, 0]])
        logits, confidences = theirs(tokens, len(text) - 1)
        ours = torch.from_numpy(np.stack(proposal.distributions)).log()
        assert torch.equal(ours.isfinite(), logits.isfinite())  # as many drafts, over the same vocabulary
        ours, logits = (rows[:, logits[0].isfinite()] for rows in (ours, logits))
        ours, logits = (rows - rows.mean(-1, keepdim=True) for rows in (ours, logits))
        errors += ((ours - logits).norm(dim=-1) / logits.norm(dim=-1)).tolist()
        expected = [] if confidences is None else confidences.sigmoid().tolist()
        assert list(proposal.confidences) == pytest.approx(expected, abs=0.02)
    # Theirs is fp32 throughout, and ours rounds to bf16 before each product.
    assert len(errors) > 20
    assert np.mean(errors) < 0.02
    assert np.max(errors) < 0.06


def spy(owner, name):
    """A patch that lets calls through, and the list that their results go to."""
    original, results = getattr(owner, name), []

    def call(*arguments, **keywords):
        results.append(original(*arguments, **keywords))
        return results[-1]

    return mock.patch.object(owner, name, call), results


@pytest.mark.parametrize(
    ("keys", "nested"),
    [
        ({}, {"target_layer_ids": [0, 2, 4]}),
        ({}, {}),
        ({}, {"input_embedding_scale": 3.0, "output_multiplier": 0.5}),
        (SLIDING, {}),
        (SLIDING | {"is_causal": False}, {}),
    ],
    ids=["named layers", "default layers", "scales", "a causal window", "a window over the whole block"],
)
def test_dflash_fills_in(target, tmp_path, keys, nested):
    nested = {"mask_token_id": MASK, "block_size": BLOCK_SIZE} | nested
    config = layer_config(num_target_layers=TARGET_LAYERS, dflash_config=nested, **keys)
    model = save_randomised(dflash.model.DFlashDraftModel(config), tmp_path)

    def theirs(tokens, anchor):
        patch, logits = spy(model, "compute_logits")
        with patch, mock.patch.object(dflash.model, "sample", return_value=tokens[:, anchor]):
            model.spec_generate(target.model, tokens[:, :anchor], BLOCK_SIZE, stop_token_ids=None)
        return logits[0][0], None

    assert_same_drafts(target, tmp_path, theirs)


@pytest.mark.parametrize(
    "heads",
    [
        {"markov_rank": 24, "enable_confidence_head": True, "confidence_head_with_markov": True},
        {"markov_rank": 24, "confidence_head_alpha": 1.0},
        {},
    ],
    ids=["both heads", "confidence without the token before", "neither head"],
)
def test_specforge_predicts_the_next_token(target, tmp_path, heads):
    """As its trainer runs a head. Its own `spec_generate` fills in, which is not what that trainer teaches."""
    nested = {"mask_token_id": MASK, "target_layer_ids": [1, 3]} | heads
    config = layer_config(num_target_layers=TARGET_LAYERS, block_size=BLOCK_SIZE, dflash_config=nested)
    model = save_randomised(specforge.DSparkDraftModel(config), tmp_path)
    lm_head, embedding = target.model.lm_head, target.model.get_input_embeddings()
    trainer = OnlineDSparkModel(model, lm_head, embedding, MASK, BLOCK_SIZE, "sdpa", num_anchors=1)

    def theirs(tokens, anchor):
        states, supervised = target.states(tokens), torch.zeros(tokens.shape)
        supervised[0, anchor : anchor + 2] = 1  # which leaves it one anchor to choose
        (first, logits), (second, confidences) = spy(model, "apply_logits_head"), spy(model, "predict_confidence")
        with first, second:
            trainer(tokens, specforge.extract_context_feature(states, model.target_layer_ids), supervised, states[-1])
        return logits[0][0, 0], None if confidences[0] is None else confidences[0][0, 0]

    assert_same_drafts(target, tmp_path, theirs)


@pytest.mark.parametrize("sample_from_anchor", [True, False], ids=["next token", "fill in"])
@pytest.mark.parametrize("draft_vocab_size", [VOCAB_SIZE, 300], ids=["whole vocabulary", "reduced vocabulary"])
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_speculators_in_either_alignment(target, tmp_path, kind, draft_vocab_size, sample_from_anchor):
    core = {"dflash": speculators_dflash, "dspark": speculators_dspark}[kind]
    kept = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))[:draft_vocab_size].sort().values
    maps = {"t2d": torch.isin(torch.arange(VOCAB_SIZE), kept), "d2t": kept - torch.arange(draft_vocab_size)}
    model = (core.DSparkDraftModel if kind == "dspark" else core.DFlashDraftModel).from_training_args(
        layer_config(),
        **maps if draft_vocab_size < VOCAB_SIZE else {},
        verifier_name_or_path=str(target.folder),
        draft_vocab_size=draft_vocab_size,
        target_layer_ids=[1, 3, 4],
        block_size=BLOCK_SIZE,
        mask_token_id=MASK,
        sample_from_anchor=sample_from_anchor,
        markov_rank=24,
        draft_attn_impl="eager",
    )
    save_randomised(model, tmp_path)

    def theirs(tokens, anchor):
        tokens = torch.nn.functional.pad(tokens, (0, 1))
        states, supervised = target.states(tokens), torch.zeros(tokens.shape)
        supervised[0, anchor : anchor + BLOCK_SIZE] = 1
        captured = torch.cat([states[layer] for layer in model.target_layer_ids], dim=-1)
        with (
            mock.patch.object(
                speculators_dflash, "select_anchors", return_value=(torch.tensor([anchor]), torch.ones(1))
            ),
            mock.patch.object(core, "compute_metrics", return_value=(None, None)) as loss,
        ):
            model(captured, tokens, supervised, states[-1], torch.zeros_like(tokens), max_anchors=1)
        given = loss.call_args.args
        confidences, trained = given[2:4] if kind == "dspark" else (None, given[2])
        rows = trained[0].bool()  # those that its loss counts
        logits = torch.full((int(rows.sum()), VOCAB_SIZE), -torch.inf).index_copy(1, kept, given[0][0, rows])
        return logits, None if confidences is None else confidences[0, rows]

    assert_same_drafts(target, tmp_path, theirs)

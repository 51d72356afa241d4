"""Heads take the checks at start too. Triton's interpreter is too slow for `make test` to run them."""

import pytest

from support.block_heads import dspark, make_block_head
from support.checkpoints import make_checkpoint
from support.cuda import backend
from support.heads import eagle3, make_head
from support.stepped import load_core

VOCAB, ONE_LAYER = 203, {"num_hidden_layers": 1}


@pytest.mark.parametrize("drafter", ["Eagle3", "DSpark"])
def test_a_worker_with_a_head_passes_its_checks_with_no_fall_back(tmp_path, drafter, caplog):
    model, head = make_checkpoint(tmp_path / "model", "qwen3", vocab_size=VOCAB, **ONE_LAYER), tmp_path / "head"
    if drafter == "DSpark":
        keys = dspark(make_block_head(head, model, "speculators", block_size=2, draft_vocab_size=4, layer=ONE_LAYER))
    else:
        keys = eagle3(make_head(head, draft_vocab_size=4, layer={"vocab_size": VOCAB}), 2)
    with caplog.at_level("INFO", "kvbaton_engine.backends.cuda"):
        load_core(model, lambda _: backend((4,), checks=True), max_num_tokens=8, max_batch_size=2, **keys)
    assert caplog.text.count("checking and tuning") > 1
    assert "using slower kernels" not in caplog.text

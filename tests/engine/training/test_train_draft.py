"""`kvbaton train-draft`, on tiny models and for seconds."""

import hashlib
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.setup_error import SetupError
from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.models.head import Head
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.heads.base import TargetWeights
from kvbaton_engine.training.heads.registry import HEAD_TYPES
from kvbaton_engine.training.run import train_draft
from kvbaton_engine.training.trainer import Trainer
from support.cluster import Process, run_kvbaton, wait_until
from support.training import write_prompts


@pytest.fixture(scope="module")
def trained(learnable, tmp_path_factory):
    """The model, the folder of a head from `kvbaton train-draft`, and the result of the command that resumed it."""
    folder = tmp_path_factory.mktemp("trained")
    command = ["train-draft", learnable, "--prompts", write_prompts(folder), "--out", folder / "head", "--minutes"]
    with Process(*command, 10) as first:
        wait_until(lambda: len(list(folder.glob("head/training/answers/*"))) > 20, "answers")
    assert "the same command resumes" in first.log
    result = run_kvbaton(*command, 0.05)
    assert result.returncode == 0, result.stderr
    return learnable, folder / "head", result


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_that_was_stopped_is_resumed_and_gives_a_head_that_serves(trained):
    model, folder, result = trained
    assert "resuming, with" in result.stderr
    assert re.search(r"training \d:\d\d of \d:\d\d: step \d+", result.stderr)
    assert float(re.search(r"On 10 held-out prompts.* ([\d.]+) tokens a step", result.stdout)[1]) >= 1
    assert f"speculative_model={folder}" in result.stdout
    head = Head.load(folder, model)
    assert (head.first_layer, head.captured) == ("layers.0", (1, 5, 6))


def test_another_type_of_head_is_trained_on_those_answers_in_the_time_that_they_left(trained, tmp_path):
    model, folder, _ = trained
    before = contents(folder)
    arguments = "--type", "dspark", "--answers-from", folder, "--minutes", 0.03, "--out", tmp_path
    result = run_kvbaton("train-draft", model, "--prompts", folder.parent / "prompts.txt", *arguments)
    assert result.returncode == 0, result.stderr
    assert "answering" not in result.stderr
    assert "decoding_type=DSpark" in result.stdout
    assert float(re.search(r"([\d.]+) tokens a step", result.stdout)[1]) >= 1
    head = BlockHead.load(tmp_path, model)
    assert (head.drafts, head.markov_rank, head.confidence) == (3, 64, True)
    assert Corpus(tmp_path / "training/answers").tokens == Corpus(folder / "training/answers").tokens
    assert contents(folder) == before


def test_a_run_with_no_time_to_train_says_so(trained, tmp_path, caplog):
    model, folder, _ = trained
    train_draft(str(model), folder.parent / "prompts.txt", 1e-6, tmp_path, None, "dflash", folder)
    assert "no time was left to train" in caplog.text


def test_a_folder_of_the_release_before_block_heads_is_resumed(learnable, corpus, tmp_path, caplog):
    """The files are written here as that release wrote them, so that no change to today's code can move them."""
    work = tmp_path / "head/training"
    (work / "answers").mkdir(parents=True)
    (work / "lock").touch()
    for number, sample in enumerate(corpus.samples):
        tensors = {"tokens": sample.tokens, "states": sample.states()}
        save_file(tensors, work / f"answers/{number:07}.safetensors", {"prompt_length": str(sample.prompt_length)})
    weights = hashlib.sha256()
    for name, tensor in sorted(load_file(learnable / "model.safetensors").items()):
        weights.update(repr((name, "BF16", tuple(tensor.shape))).encode() + tensor.view(torch.uint8).numpy().tobytes())
    ledger = {"model": weights.hexdigest()[:32], "prompts": "f413d7b2287822dc", "conversations": 40}
    (work / "ledger.json").write_text(json.dumps(ledger | {"answering_s": 60.0, "training_s": 1.0}))

    shapes = {"fc": (64, 192), "q": (128, 128), "k": (32, 128), "v": (32, 128), "o": (64, 128)}
    shapes |= {"gate": (128, 64), "up": (128, 64), "down": (64, 128), "gain": (64,)}
    head = {name: (0.1 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    *matrices, gain = head.values()
    optimisers = [torch.optim.Muon(matrices), torch.optim.AdamW([gain])]
    sum(weight.sum() for weight in head.values()).backward()
    for optimiser in optimisers:
        optimiser.step()
    head |= {"state_scales": torch.ones(3, 64), "final_scales": torch.ones(64), "whitening": torch.eye(64)}
    saved = {"done": (9000, 5), "head": head, "optimisers": [optimiser.state_dict() for optimiser in optimisers]}
    torch.save(saved, work / "trainer.pt")

    with caplog.at_level("INFO"):
        train_draft(str(learnable), write_prompts(tmp_path), 4, work.parent, None)
    assert f"resuming, with {corpus.tokens} tokens of answers and 1 s of training" in caplog.text
    assert Head.load(work.parent, learnable).captured == (1, 5, 6)
    trainer = Trainer(
        HEAD_TYPES["eagle3"], TargetWeights.load(learnable, torch.device("cpu")), corpus, work / "trainer.pt"
    )
    trainer.step(0.5)
    assert int(re.match(r"step (\d+)", trainer.summary())[1]) > 9000


def test_nothing_is_overwritten_that_is_not_this_runs(trained, tiny, tmp_path):
    model, folder, _ = trained
    prompts, others = folder.parent / "prompts.txt", tmp_path / "others.txt"
    others.write_text("a\nb\n")
    before = contents(folder)
    for arguments, message in [
        ((model, others, 1, folder, None), "differs in its prompts"),
        ((tiny, prompts, 1, folder, None), "differs in its model"),
        ((model, prompts, 1, model, None), "is not empty"),
        ((model, prompts, 1, others, None), "cannot write to"),
        ((model, prompts, 1, folder, None, "dspark"), "holds a run of --type eagle3; .* --answers-from"),
        ((model, prompts, 1, folder, None, "eagle3", tmp_path), "did not begin with that --answers-from"),
        ((model, prompts, 1, tmp_path / "new", None, "dspark", model), "holds no run of train-draft"),
        ((tiny, prompts, 1, tmp_path / "new", None, "dspark", folder), "differs in its model; --answers-from"),
    ]:
        with pytest.raises(SetupError, match=message):
            train_draft(str(arguments[0]), *arguments[1:])
    assert contents(folder) == before


def test_bad_arguments_are_refused_in_a_line(tiny, tmp_path):
    (tmp_path / "long.txt").write_text("a " * 3000 + "\n" + "b " * 3000)
    with pytest.raises(SetupError, match="shorter than 2046 tokens"):
        train_draft(str(tiny), tmp_path / "long.txt", 1, tmp_path / "out", None)
    with pytest.raises(SetupError, match="--device is tpu"):
        train_draft(str(tiny), tmp_path / "long.txt", 1, tmp_path / "out", "tpu")
    result = run_kvbaton("train-draft", tiny, "--prompts", "x", "--minutes", "nan", "--out", tmp_path / "out")
    assert (result.returncode, result.stderr) == (1, "kvbaton: error: --minutes must be a number above 0, not nan\n")
    result = run_kvbaton(
        "train-draft", tiny, "--prompts", "x", "--minutes", 1, "--out", tmp_path / "out", "--type", "mtp"
    )
    assert result.returncode
    assert all(name in result.stderr for name in HEAD_TYPES)
    assert not (tmp_path / "out").exists()

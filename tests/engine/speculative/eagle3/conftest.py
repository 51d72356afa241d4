import pytest
from safetensors.torch import load_file, save_file

from support.checkpoints import make_checkpoint
from support.cluster import Process, run_kvbaton, wait_until
from support.heads import make_head
from support.tiny_tokenizer import EOS


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    """The folder of a head for `tiny`."""
    return make_head(tmp_path_factory.mktemp("head"), norm_before_residual=True)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny model with enough layers for the default capture, which is then of the inputs of 2, 4 and 5."""
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def learnable(tmp_path_factory):
    """A tiny Qwen3 whose answers are made of a few tokens, so that there is something to learn in seconds."""
    model = make_checkpoint(tmp_path_factory.mktemp("learnable"), "qwen3", num_hidden_layers=6)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][100:112] *= 12
    weights["lm_head.weight"][EOS] = 5 * weights["lm_head.weight"][EOS + 1]
    save_file(weights, model / "model.safetensors")
    return model


@pytest.fixture(scope="session")
def trained(learnable, tmp_path_factory):
    """The model, the folder of a head from `kvbaton train-draft`, and the result of the command that resumed it."""
    folder = tmp_path_factory.mktemp("trained")
    prompts = folder / "prompts.txt"
    prompts.write_text("".join(f"What follows {number}?\n" for number in range(200)))
    command = ["train-draft", learnable, "--prompts", prompts, "--out", folder / "head", "--minutes"]
    with Process(*command, 10) as first:
        wait_until(lambda: len(list(folder.glob("head/training/answers/*"))) > 20, "answers")
    assert "the same command resumes" in first.log
    result = run_kvbaton(*command, 0.1)
    assert result.returncode == 0, result.stderr
    return learnable, folder / "head", result

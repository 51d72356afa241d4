"""The target's answers with their hidden states, a file each. They outlast the run, so that it can be resumed."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    path: Path
    tokens: Tensor  # the prompt and the answer
    prompt_length: int

    @property
    def output(self) -> Tensor:
        return self.tokens[self.prompt_length :]

    def states(self) -> Tensor:
        """bf16 [token, captured * hidden], for every token but the last."""
        with safe_open(self.path, "pt") as file:
            states: Tensor = file.get_tensor("states")
        return states


class Corpus:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.samples = [_read(path) for path in sorted(folder.glob("*.safetensors"))]
        self.tokens = sum(len(sample.output) for sample in self.samples)

    def add(self, tokens: list[int], prompt_length: int, states: Tensor) -> None:
        sample = Sample(self._folder / f"{len(self.samples):07}.safetensors", torch.tensor(tokens), prompt_length)
        partial = self._folder / "partial"
        save_file({"tokens": sample.tokens, "states": states}, partial, {"prompt_length": str(prompt_length)})
        partial.replace(sample.path)
        self.samples.append(sample)
        self.tokens += len(sample.output)

    def ranked_tokens(self, vocab_size: int) -> tuple[Tensor, Tensor]:
        """How often each token is in the answers, and its id, commonest first. Ties go to the lower id."""
        counts = torch.cat([sample.output for sample in self.samples]).bincount(minlength=vocab_size)
        counts, ids = counts.sort(descending=True, stable=True)
        return counts, ids


def share_answers(source: Path, folder: Path) -> None:
    """Gives a new corpus the answers of another. Their files never change, so a hard link is as good as a copy."""
    folder.mkdir(exist_ok=True)
    partial = folder / "partial"
    for path in sorted(source.glob("*.safetensors")):
        if (folder / path.name).exists():
            continue
        try:
            (folder / path.name).hardlink_to(path)
        except OSError:  # as on another file system
            shutil.copyfile(path, partial)
            partial.replace(folder / path.name)


def _read(path: Path) -> Sample:
    with safe_open(path, "pt") as file:
        # A copy, so that the file is not kept mapped.
        return Sample(path, file.get_tensor("tokens").clone(), int(file.metadata()["prompt_length"]))

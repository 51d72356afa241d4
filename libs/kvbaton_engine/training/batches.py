"""Samples, packed end to end into batches of one size: a CPU's matrix library compiles anew for every shape."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton_engine.training.corpus import Sample

_PADDED_TO = 512
_MOST_POSITIONS = 4  # for each row wanted; long prompts with short answers make a batch of fewer rows


@dataclass(frozen=True)
class Batch:
    """Every position gives the head a key and a value. Only those in `rows`, which lie in answers, are trained on."""

    states: Tensor  # [position, captured, hidden]
    tokens: Tensor  # [position]: the token after each state
    positions: Tensor  # [position], within its sample
    rows: Tensor  # [row], indexes of the above
    ahead: Tensor  # [row]: how many states its sample has after it
    lengths: list[int]  # the positions of each sample; the rest is padding
    row_counts: list[int]  # each sample's rows, which end one before its last position

    @staticmethod
    def of(samples: Sequence[tuple[Sample, int]], hidden_size: int, device: torch.device) -> "Batch":
        """Each sample comes with the count of its rows to take."""
        counts = [count for _, count in samples]
        lengths = [sample.prompt_length + count for sample, count in samples]
        size = -(-sum(lengths) // _PADDED_TO) * _PADDED_TO
        parts = [sample.states()[:length] for (sample, _), length in zip(samples, lengths, strict=True)]
        states = torch.cat([*parts, parts[0].new_zeros(size - sum(lengths), parts[0].shape[1])])
        tokens, positions, ahead = torch.zeros(3, size, dtype=torch.long)
        start = 0
        for (sample, count), length in zip(samples, lengths, strict=True):
            end = start + length
            tokens[start:end], positions[start:end] = sample.tokens[1 : length + 1], torch.arange(length)
            ahead[end - 1 - count : end - 1] = torch.arange(count, 0, -1)
            start = end
        rows = ahead.nonzero()[:, 0]
        tensors = states.view(size, -1, hidden_size), tokens, positions, rows, ahead[rows]
        states, tokens, positions, rows, ahead = (tensor.to(device) for tensor in tensors)
        return Batch(states, tokens, positions, rows, ahead, lengths, counts)


def batches(samples: Sequence[Sample], rows: int, hidden_size: int, device: torch.device, seed: int) -> Iterator[Batch]:
    """Yields batches without end, shuffling the samples for each epoch."""
    rng, room = random.Random(seed), rows
    taken: list[tuple[Sample, int]] = []
    while True:
        for sample in rng.sample(samples, len(samples)):
            count = min(room, len(sample.output) - 1)
            taken.append((sample, count))
            room -= count
            if not room or sum(each.prompt_length + n for each, n in taken) >= _MOST_POSITIONS * rows:
                yield Batch.of(taken, hidden_size, device)
                taken, room = [], rows

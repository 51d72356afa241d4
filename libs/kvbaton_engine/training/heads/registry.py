"""The types of head, by their names in `--type` and in the `speculators` layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads import dflash_init, eagle3_init
from kvbaton_engine.training.heads.base import TargetWeights, TorchHead
from kvbaton_engine.training.heads.dflash import DFlashHead
from kvbaton_engine.training.heads.dspark import DSparkHead
from kvbaton_engine.training.heads.eagle3 import Eagle3Head


@dataclass(frozen=True)
class HeadType:
    decoding_type: str  # that serves it
    build: Callable[[TargetWeights], TorchHead]
    # Given the head, a large batch, the answers' commonest tokens and their counts.
    initialise: Callable[[Any, Batch, Tensor, Tensor], None]


HEAD_TYPES = {
    "eagle3": HeadType("Eagle3", Eagle3Head, eagle3_init.initialise),
    "dflash": HeadType("DFlash", DFlashHead, dflash_init.initialise),
    "dspark": HeadType("DSpark", DSparkHead, dflash_init.initialise),
}

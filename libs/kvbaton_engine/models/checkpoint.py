"""A model's checkpoint, with its tensors under the plain names that `Decoder` uses."""

from pathlib import Path

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.registry import FAMILIES
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.names import Ignore


def open_checkpoint(folder: Path, arch: Architecture) -> Checkpoint:
    """Opens a checkpoint without its next-token (MTP) layers, which only a drafter loads."""
    return Checkpoint(folder, arch.quantization, [*FAMILIES[arch.family].tensors(arch), Ignore("mtp")])

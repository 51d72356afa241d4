"""From a config.json to its family: each module in `families/` is found here, and needs no other mention.

Nothing here imports NumPy or torch, so `kvbaton serve` can check a config before it starts a worker.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from kvbaton.model.architecture import Architecture
from kvbaton.model.files import read_config
from kvbaton.model.quantization import AT_LOAD, MADE_AT_LOAD, declared, declared_beside, declared_method
from kvbaton.model.sharding import WHOLE, Shard
from kvbaton.setup_error import SetupError
from kvbaton_engine.models import families
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family
from kvbaton_engine.models.ops import Ops, Tensor

_MODULES = [import_module(module.name) for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")]
FAMILIES: dict[str, Family] = {
    each.model_type: each for module in _MODULES for each in vars(module).values() if isinstance(each, Family)
}
_BY_ARCHITECTURE = {name: family for family in FAMILIES.values() for name in family.architectures}


def load_architecture(folder: Path, quantize: str | None = None, max_seq_len: int | None = None) -> Architecture:
    """`quantize` and `max_seq_len` are the server's settings of `quantization` and `max_seq_len`."""
    path = folder / "config.json"
    if not path.is_file():
        raise SetupError(f"{folder} has no config.json")
    config = read_config(folder)
    try:
        architecture = read_architecture(config, max_seq_len)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    stored = architecture.quantization or declared_beside(folder)
    if quantize and quantize not in MADE_AT_LOAD:
        if (method := declared_method(folder, config)) != quantize:
            raise SetupError(
                f"quantization is {quantize}, but the weights in {folder} are {method or 'not quantised'}; "
                f"unset it, or use a checkpoint in that format. Only {', '.join(MADE_AT_LOAD)} can be made at load"
            )
    elif stored and quantize and quantize not in stored:
        raise SetupError(
            f"quantization is {quantize}, but the weights in {folder} are already {stored}; "
            "unset it, or use the model's bf16 checkpoint"
        )
    return replace(architecture, quantization=stored or (quantize + AT_LOAD if quantize else ""))


def read_architecture(config: dict[str, Any], max_seq_len: int | None = None) -> Architecture:
    family = _family(config)
    values = {**family.defaults, **config, "model_type": family.model_type}
    return replace(family.read(Config(values, max_seq_len)), quantization=declared(config))


def forward(
    ops: Ops[Tensor], arch: Architecture, capture: Sequence[int] = (), shard: Shard = WHOLE
) -> dict[str, Tensor]:
    """The model function of the architecture's family. See `Decoder.forward`."""
    return FAMILIES[arch.family].decoder(ops, arch, shard).forward(capture)


def _family(config: Mapping[str, Any]) -> Family:
    named = config.get("architectures") or config.get("model_type")
    name = str(named[0] if named and isinstance(named, list) else named)
    if family := _BY_ARCHITECTURE.get(name) or FAMILIES.get(name):
        return family
    raise SetupError(f"architecture {name} is not supported; kvbaton runs {', '.join(_BY_ARCHITECTURE)}")

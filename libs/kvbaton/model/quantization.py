"""How a model's weights are quantised, by what its settings files say. What cannot be read is refused here, by name.

The files' settings for activations are ignored, since each weight format has its own arithmetic here. So are their
lists of modules that are unquantised or have their own settings, since each tensor's type and shape show that.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError

AT_LOAD = " at load"  # follows the `quantization` key's value, for weights that we convert
MADE_AT_LOAD = ("fp8", "int8", "int4")  # the key's values that ask for that
BLOCK = 128  # outputs and inputs that share a scale, in a checkpoint with block scales
MODELOPT_FILE = "hf_quant_config.json"

_MODELOPT = {"FP8": "fp8 tensor", "FP8_PER_CHANNEL_PER_TOKEN": "fp8 channel"}
_GROUP_UNIT = 32  # the integer kernels take so many inputs at a time, under one scale


class Scheme(NamedTuple):
    """How a matrix of integers is quantised."""

    symmetric: bool
    bits: Literal[4, 8]
    group: int  # inputs that share a scale; 0 for all of them

    def __str__(self) -> str:
        sharing = f"group {self.group}" if self.group else "channel"
        return f"int{self.bits} {sharing}{'' if self.symmetric else ' asymmetric'}"


@dataclass(frozen=True)
class Integers:
    """A checkpoint's integer matrices."""

    layout: str = ""  # `awq`, `gptq`, `gptq_v2` or `compressed-tensors`; empty if there are none
    schemes: tuple[Scheme, ...] = ()  # each matrix has the first of them that its tensors fit

    @staticmethod
    def of(layout: str, schemes: Set[Scheme]) -> "Integers":
        """A matrix can fit two schemes. The one that is right for both goes first: zero points, then more bits."""
        ordered = sorted(schemes, key=lambda scheme: (scheme.symmetric, -scheme.bits, scheme.group))
        return Integers(layout if schemes else "", tuple(ordered))

    def __str__(self) -> str:
        return f"{self.layout} {' + '.join(map(str, self.schemes))}".strip()


class _Declared(NamedTuple):
    floats: str = ""
    integers: Integers = Integers()


def declared(config: dict[str, Any]) -> str:
    """The quantisation that a config.json declares, such as `fp8 block` or `gptq int4 group 128`. Empty for none."""
    return " + ".join(filter(None, map(str, _read(config))))


def declared_integers(config: dict[str, Any]) -> Integers:
    return _read(config).integers


def declared_method(folder: Path, config: dict[str, Any]) -> str:
    """The checkpoint's `quant_method`, such as `awq`, if `declared` has accepted it. Empty if it is not quantised."""
    settings = config.get("quantization_config") or config.get("compression_config")
    return str(settings["quant_method"]) if settings else "modelopt" if declared_beside(folder) else ""


def declared_beside(folder: Path) -> str:
    """Like `declared`, but reads hf_quant_config.json, where ModelOpt's older exports keep these settings."""
    path = folder / MODELOPT_FILE
    settings = read_json(path)
    try:
        return _modelopt(_section(settings, "quantization") or settings).floats
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def _read(config: dict[str, Any]) -> _Declared:
    # Early releases of compressed-tensors wrote the second key.
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        return _Declared()
    method = settings.get("quant_method", "unnamed") if isinstance(settings, dict) else settings
    readers: dict[str, Callable[[dict[str, Any]], _Declared]] = {
        "fp8": _fp8,
        "modelopt": _modelopt,
        "compressed-tensors": _compressed_tensors,
        "awq": _awq,
        "gptq": _gptq,
        "mxfp4": lambda _: _Declared("mxfp4"),
    }
    if not isinstance(settings, dict) or str(method) not in readers:
        raise _unsupported("quantization_config", method, f"a quant_method of {_either(*readers)}")
    return readers[method](settings)


def _fp8(settings: dict[str, Any]) -> _Declared:
    _expect(settings, "fmt", None, "e4m3")
    _expect(settings, "weight_block_size", None, [BLOCK, BLOCK])
    return _Declared("fp8 block" if settings.get("weight_block_size") else "fp8 tensor")


def _modelopt(settings: dict[str, Any]) -> _Declared:
    _expect(settings, "quant_algo", None, *_MODELOPT)
    _expect(settings, "kv_cache_quant_algo", None, "FP8")
    return _Declared(_MODELOPT.get(settings.get("quant_algo", ""), ""))


def _compressed_tensors(settings: dict[str, Any]) -> _Declared:
    _expect(_section(settings, "sparsity_config"), "format", None, "dense")
    if _section(settings, "transform_config"):
        raise _unsupported("transform_config", "rotations", "weights that are not rotated")
    if (cache := _section(settings, "kv_cache_scheme")) and _type(cache) != "float8":
        raise _unsupported("kv_cache_scheme", _type(cache), "float8")
    groups, strategies, schemes = _section(settings, "config_groups"), set(), set()
    for name in groups:
        if not (weights := _section(group := _section(groups, name), "weights")):
            continue
        if _type(weights) == "float8":
            formats = ["float-quantized"]
            strategies.add(_compressed_fp8(weights))
        elif _type(weights) in ("int4", "int8"):
            formats = ["pack-quantized", "int-quantized"]
            schemes.add(_compressed_integers(weights))
        else:
            raise _unsupported(f"config_groups.{name}.weights", _type(weights), "float8, int8 or int4")
        for section in (settings, group):
            _expect(section, "format", None, *formats, "naive-quantized", "mixed-precision")
    fp8 = f"fp8 {'+'.join(sorted(strategies))}" if strategies else ""
    return _Declared(fp8, Integers.of("compressed-tensors", schemes))


def _compressed_fp8(weights: dict[str, Any]) -> str:
    _expect(weights, "strategy", "tensor", "channel", "block")
    _expect(weights, "block_structure", None, [BLOCK, BLOCK])
    _expect(weights, "symmetric", None, True)
    return str(weights["strategy"])


def _compressed_integers(weights: dict[str, Any]) -> Scheme:
    _expect(weights, "strategy", "tensor", "channel", "group")
    group = weights.get("group_size") if weights["strategy"] == "group" else -1
    return _scheme(weights.get("symmetric", True), weights["num_bits"], group)


def _awq(settings: dict[str, Any]) -> _Declared:
    settings = {"bits": 4, "group_size": 128} | settings
    for key in ("version", "format", "checkpoint_format"):
        _expect(settings, key, None, "gemm", "GEMM")
    if settings.get("backend") == "llm-awq":
        raise _unsupported("backend", "llm-awq", "AutoAWQ's gemm layout")
    schemes = set()
    for own in _with_overrides(settings):
        _expect(own, "bits", 4)
        # The layout has zero points, whatever `zero_point` says.
        schemes.add(_scheme(False, own["bits"], own["group_size"]))
    return _Declared(integers=Integers.of("awq", schemes))


def _gptq(settings: dict[str, Any]) -> _Declared:
    settings = {"bits": None, "group_size": 128, "sym": True} | settings
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _unsupported("checkpoint_format", layout, "gptq or gptq_v2")
    schemes = {_scheme(own["sym"], own["bits"], own["group_size"]) for own in _with_overrides(settings)}
    return _Declared(integers=Integers.of(layout, schemes))


def _with_overrides(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings of AWQ or GPTQ, and then those that GPTQModel's `dynamic` gives to some of the modules."""
    overrides = _section(settings, "dynamic")
    for own in (settings, *(settings | _section(overrides, pattern) for pattern in overrides)):
        _expect(own, "pack_dtype", None, "int32")
        for key in ("rotation", "adapter"):
            if own.get(key):
                raise _unsupported(key, own[key], f"weights with no {key}")
        yield own


def _scheme(symmetric: object, bits: object, group: object) -> Scheme:
    if bits not in (4, 8):
        raise _unsupported("bits", bits, "4 or 8")
    if not isinstance(group, int) or not (group == -1 or (group > 0 and group % _GROUP_UNIT == 0)):
        raise _unsupported("group_size", group, f"a multiple of {_GROUP_UNIT}, or -1")
    return Scheme(bool(symmetric), 4 if bits == 4 else 8, max(group, 0))


def _type(scheme: dict[str, Any]) -> str:
    return f"{scheme.get('type')}{scheme.get('num_bits')}"


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise SetupError(f"{key} must be an object, not {section!r}")
    return section


def _expect(settings: dict[str, Any], key: str, *allowed: object) -> None:
    if settings.get(key) not in allowed:
        raise _unsupported(key, settings.get(key), _either(*allowed))


def _either(*choices: object) -> str:
    *others, last = (str(choice) for choice in choices if choice is not None)
    return f"{', '.join(others)} or {last}" if others else last


def _unsupported(key: str, value: object, supported: str) -> SetupError:
    return SetupError(f"{key} ({value}) is not supported, only {supported}; use the model's bf16 checkpoint instead")

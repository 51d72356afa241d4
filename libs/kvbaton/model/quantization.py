"""How a model's weights are quantised, by what its settings files say. All but FP8 is refused here, by name.

What these files say of activations is not read, as activations stay in bf16. Nor are their lists of the modules that
were left alone: each tensor's own type says that.
"""

from pathlib import Path
from typing import Any

from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError

AT_LOAD = " at load"  # follows the `quantization` key's value, for weights that we convert
BLOCK = 128  # outputs and inputs that share a scale, in a checkpoint with block scales
MODELOPT_FILE = "hf_quant_config.json"

_MODELOPT = {"FP8": "fp8 tensor", "FP8_PER_CHANNEL_PER_TOKEN": "fp8 channel"}


def declared(config: dict[str, Any]) -> str:
    """From a config.json: `fp8` and what shares a scale (`block`, `channel` or `tensor`), or nothing for none."""
    # Early releases of compressed-tensors wrote the second key.
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        return ""
    method = settings.get("quant_method", "unnamed") if isinstance(settings, dict) else settings
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}
    if not isinstance(settings, dict) or str(method) not in readers:
        raise _unsupported("quantization_config", method)
    return readers[method](settings)


def declared_beside(folder: Path) -> str:
    """The same from ModelOpt's own file, which its older exports have instead."""
    path = folder / MODELOPT_FILE
    settings = read_json(path)
    try:
        return _modelopt(_section(settings, "quantization") or settings)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def _fp8(settings: dict[str, Any]) -> str:
    _expect(settings, "fmt", None, "e4m3")
    _expect(settings, "weight_block_size", None, [BLOCK, BLOCK])
    return "fp8 block" if settings.get("weight_block_size") else "fp8 tensor"


def _compressed_tensors(settings: dict[str, Any]) -> str:
    _expect(_section(settings, "sparsity_config"), "format", None, "dense")
    if _section(settings, "transform_config"):
        raise _unsupported("transform_config", "rotations")
    if scheme := _section(settings, "kv_cache_scheme"):
        _expect_fp8(scheme, "kv_cache_scheme")
    groups, strategies = _section(settings, "config_groups"), set()
    for name in groups:
        if weights := _section(_section(groups, name), "weights"):
            _expect_fp8(weights, f"config_groups.{name}.weights")
            _expect(settings, "format", None, "float-quantized", "naive-quantized", "mixed-precision")
            _expect(weights, "strategy", "tensor", "channel", "block")
            _expect(weights, "block_structure", None, [BLOCK, BLOCK])
            _expect(weights, "symmetric", None, True)
            strategies.add(weights["strategy"])
    return f"fp8 {'+'.join(sorted(strategies))}" if strategies else ""


def _modelopt(settings: dict[str, Any]) -> str:
    _expect(settings, "quant_algo", None, *_MODELOPT)
    _expect(settings, "kv_cache_quant_algo", None, "FP8")
    return _MODELOPT.get(settings.get("quant_algo", ""), "")


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise SetupError(f"{key} must be an object, not {section!r}")
    return section


def _expect(settings: dict[str, Any], key: str, *allowed: object) -> None:
    if settings.get(key) not in allowed:
        raise _unsupported(key, settings.get(key))


def _expect_fp8(scheme: dict[str, Any], key: str) -> None:
    if (kind := f"{scheme.get('type')}{scheme.get('num_bits')}") != "float8":
        raise _unsupported(key, kind)


def _unsupported(key: str, value: object) -> SetupError:
    return SetupError(
        f"{key} ({value}) is not supported; use the model's bf16 checkpoint, or one in FP8 (e4m3) with a scale for "
        f"each tensor, channel or {BLOCK}x{BLOCK} block"
    )

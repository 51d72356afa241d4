"""The values of a model's config.json, each checked as it is read. A bad one is refused by the name of its key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvbaton.setup_error import SetupError

_MOST, _MOST_HEAD_SIZE = 2**31 - 1, 4096
_LEAST_NUMBER, _MOST_NUMBER = 1e-30, 1e30  # well inside what fp32 holds


@dataclass(frozen=True)
class Config:
    """A key that is null counts as absent. If the reader then gives no default, the key is refused."""

    values: Mapping[str, Any]
    max_seq_len: int | None = None  # the server's setting, which picks LongRoPE's short or long factors

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def updated(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = _MOST) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise SetupError(f"{key} must be an integer from {least} to {most}, not {value!r}")
        return value

    def head_size(self, key: str, default: int | None = None) -> int:
        if (size := self.count(key, default, most=_MOST_HEAD_SIZE)) % 16:
            raise SetupError(f"{key} {size} is not supported; it must be a multiple of 16")
        return size

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_positive(value := self.get(key, default)):
            raise SetupError(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_positive, values)):
            raise SetupError(f"{key} must be a list of {length} positive numbers")
        return tuple(map(float, values))

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise SetupError(f"{key} must be true or false, not {value!r}")
        return bool(value)

    def sequence(self, key: str) -> list[Any]:
        if not isinstance(values := self.get(key, []), list):
            raise SetupError(f"{key} must be a list, not {values!r}")
        return values

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(section := self.get(key, {}), dict):
            raise SetupError(f"{key} must be an object, not {section!r}")
        return section

    def require(self, key: str, *supported: object) -> None:
        """Refuses the key unless it is absent or has one of these values."""
        if (value := self.get(key)) is not None and value not in supported:
            raise SetupError(f"{key} ({value}) is not supported for this architecture")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and _LEAST_NUMBER <= value <= _MOST_NUMBER

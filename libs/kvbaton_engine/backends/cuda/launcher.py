"""Calls the kernels, with the variants that were chosen for this GPU. The checks at start subclass it to watch them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.kernels.matrix import PLAIN_TILE, Matrix, Tile

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048)  # rows for which a tile is chosen

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Choices:
    """The kernel variants to use. Only `flashinfer` changes the bits; the others change only the speed."""

    tiles: Mapping[str, Mapping[int, Tile]] = field(default_factory=dict)  # by `product_name`, then by batch size
    plain_attention: bool = False  # one tile serves all queries, and takes a sequence's segments in turn
    flashinfer: bool = False


class Launcher:
    def __init__(self, chip: Chip, choices: Choices) -> None:
        self.chip, self.choices = chip, choices
        self.watching = True  # for subclasses: whether the pass has real rows

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        self.watching = False
        try:
            yield
        finally:
            self.watching = True

    def run(self, kernel: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return kernel(*args, **kwargs)

    def multiply(
        self, kernel: Callable[..., Tensor], rows: int, x: Tensor, matrix: Matrix, extra: Any, *more: Any
    ) -> Tensor:
        """Runs a product in which about so many rows share each weight. One that was not tuned takes the plain tile."""
        chosen = self.choices.tiles.get(product_name(kernel, matrix, extra), {})
        nearest = max((size for size in chosen if size <= batch_size(rows)), default=0)
        return self.run(kernel, chosen.get(nearest, PLAIN_TILE), x, matrix, extra, *more)


def batch_size(rows: int) -> int:
    return next((size for size in BATCH_SIZES if size >= rows), BATCH_SIZES[-1])


def batch_sizes(max_tokens: int) -> list[int]:
    """A number of rows for each size that passes of up to so many tokens can have."""
    return [min(size, max_tokens) for size in BATCH_SIZES if size <= batch_size(max_tokens)]


def product_name(kernel: Callable[..., Tensor], matrix: Matrix, extra: object) -> str:
    """Products of one name run the same binary for a tile. `extra` is the argument after the matrix."""
    return f"{kernel.__name__} {matrix.name} {type(extra).__name__}"

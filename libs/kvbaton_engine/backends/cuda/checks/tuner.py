"""Finds the fastest tile for each of a model's products, among those that give the plain tile's bits."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError
from triton.testing import do_bench

from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.cuda.checks.rig import same_bits
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.graphs import Action, graph_capture
from kvbaton_engine.backends.cuda.kernels.matrix import PLAIN_TILE, Matrix, Product, Tile
from kvbaton_engine.backends.cuda.launcher import Choices, Launcher, batch_size, product_name

_TILES = (
    Tile(64, 16, 128, 4, 5),
    Tile(64, 32, 128, 4, 4),
    PLAIN_TILE,
    Tile(128, 64, 64, 8, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 256, 64, 8, 3),
)
_MOST_SUMS = 128  # that one thread may hold, of its 255 registers
_MOST_PARALLEL_ROWS = 256  # with more, the tiles of rows fill the GPU
_SPARE_SHARED_MEMORY = 2 << 10  # for scales and barriers


def candidates(product: Product, size: int, chip: Chip) -> list[Tile]:
    """The tiles that are worth trying for a batch of that size, beside the plain one."""
    tiles = [tile for tile in _TILES if min(size // 4, PLAIN_TILE.rows) <= tile.rows <= 2 * size]
    if product.splits > 1 and size <= _MOST_PARALLEL_ROWS:
        serial = [tile for tile in tiles if size > PLAIN_TILE.rows]
        tiles = [*serial, *(replace(tile, parallel=True) for tile in tiles if tile.rows <= 128)]
    fitted = (_fitted(tile, product, chip) for tile in tiles)
    return [tile for tile in fitted if tile and tile != PLAIN_TILE]


def _fitted(tile: Tile, product: Product, chip: Chip) -> Tile | None:
    """The tile with its stages cut to fit shared memory.

    None if it cannot fit, or its sums would not fit in registers.
    """
    # Beside a segment's sum, there may be that of a block that is still to be scaled, and that of earlier segments.
    # The scales of integers take as many registers again, and so do FP8's where the sums lie in tensor memory.
    held = {"bf16": 1, "mxfp4": 2, "fp8": 4 if chip.capability // 10 == 10 else 2, "integer": 3}[product.format]
    sums = held + (product.splits > 1 and not tile.parallel)
    if sums * tile.outputs * tile.rows // (32 * tile.warps) > _MOST_SUMS:
        return None
    if tile.rows > 128 and not chip.has_large_tiles:  # the operands pass through the registers too
        return None
    depth, activation_bits = (128, 8) if product.block else (tile.depth, 16)
    stage_bytes = depth * (tile.outputs * max(product.bits, 8) + tile.rows * activation_bits) // 8
    stages = min(tile.stages, (chip.shared_memory - _SPARE_SHARED_MEMORY) // stage_bytes)
    return replace(tile, stages=stages) if stages > 1 else None


class Tuner(Launcher):
    """Tries each product where the model runs it, with its real operands."""

    def __init__(self, chip: Chip, choices: Choices, device: torch.device) -> None:
        super().__init__(chip, choices)
        self._device = device
        self._times: dict[str, dict[int, dict[Tile, float]]] = defaultdict(dict)  # by product, and by batch size
        self._faults: dict[tuple[str, Tile], str] = {}

    def multiply(
        self, kernel: Callable[..., Tensor], rows: int, x: Tensor, matrix: Matrix, extra: Any, *more: Any
    ) -> Tensor:
        def launch(tile: Tile) -> Tensor:
            return kernel(tile, x, matrix, extra, *more)

        name, size, plain = product_name(kernel, matrix, extra), batch_size(rows), launch(PLAIN_TILE)
        if self.watching and size not in self._times[name]:
            sound = [PLAIN_TILE]
            for tile in candidates(matrix.product, size, self.chip):
                try:
                    if same_bits(launch(tile), plain):
                        sound.append(tile)
                    else:
                        self._faults[name, tile] = "gives other bits"
                except torch.OutOfMemoryError:  # that says nothing of the tile, and must not be kept as its result
                    raise
                except (TritonError, RuntimeError) as error:  # the second is what its compiler's passes raise
                    self._faults[name, tile] = f"fails to run ({type(error).__name__})"
            self._times[name][size] = {tile: duration(partial(launch, tile), self._device) for tile in sound}
        return plain

    def fastest(self) -> dict[str, dict[int, Tile]]:
        """The fastest tile for each product and batch size. A tile that failed at any batch size is used at none."""

        def best(name: str, times: dict[Tile, float]) -> Tile:
            return min((tile for tile in times if (name, tile) not in self._faults), key=times.__getitem__)

        return {name: {size: best(name, times) for size, times in own.items()} for name, own in self._times.items()}

    def check(self) -> Check:
        detail = f"{len(self._times)} shapes"
        if self._faults:
            (name, tile), fault = next(iter(self._faults.items()))
            detail = f"{len(self._faults)} are left out; {tile} {fault} for {name}"
        return Check("every tile of a product gives the same bits", not self._faults, detail, required=False)


def duration(action: Callable[[], Any], device: torch.device) -> float:
    """An action's time in milliseconds. On a GPU it leaves out the host's time, and starts with the L2 cache cold."""
    if device.type != "cuda":
        began = time.perf_counter()
        action()
        return 1e3 * (time.perf_counter() - began)
    replay: Action = graph_capture(device)(action)
    return float(do_bench(replay, warmup=1, rep=5, return_mode="median"))

"""The CPU kernels. csrc/program.h and csrc/sampler.h say what each call does. A bad value raises ValueError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PANEL: int

def instruction_sets() -> list[str]: ...

class Pool:
    def __init__(self, isa: str, threads: int, cores: int, board: int | None) -> None: ...
    @property
    def share(self) -> int: ...
    @property
    def progress(self) -> int: ...

class Buffer:
    def __init__(self, capacity: int, width: int, rounded: bool, selected: bool) -> None: ...
    def array(self) -> NDArray[np.float32]: ...

class Program:
    def __init__(
        self, pool: Pool, kv: NDArray[np.uint16 | np.uint8], max_tokens: int, kv_scales: Sequence[float] = ()
    ) -> None: ...
    def embed(self, table: NDArray[np.uint16], vocab_size: int, out: Buffer, /) -> None: ...
    def angles(self, frequencies: Sequence[float], out: Buffer, /) -> None: ...
    def rms_norm(self, x: Buffer, weight: NDArray[np.float32], eps: float, out: Buffer, /) -> None: ...
    def linear(
        self,
        x: Buffer,
        matrix: NDArray[np.uint16],
        bias: NDArray[np.float32] | None,
        residual: Buffer | None,
        out: Buffer,
    ) -> None: ...
    def linear_fp8(
        self,
        x: Buffer,
        matrix: NDArray[np.uint8],
        scales: NDArray[np.float32],
        block: int,
        bias: NDArray[np.float32] | None,
        residual: Buffer | None,
        out: Buffer,
    ) -> None: ...
    def store_kv(
        self,
        qkv: Buffer,
        angles: Buffer,
        q_norm: NDArray[np.float32] | None,
        k_norm: NDArray[np.float32] | None,
        eps: float,
        layer: int,
        queries: Buffer,
    ) -> None: ...
    def attend(self, queries: Buffer, layer: int, out: Buffer, /) -> None: ...
    def copy(self, x: Buffer, column: int, out: Buffer, /) -> None: ...
    def run(self, spans: Sequence[tuple[Sequence[int], int, Sequence[int], int]], /) -> None: ...

class Draw:
    def __init__(
        self,
        row: int,
        seed: int,
        choice: int,
        position: int,
        noise: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        seen: NDArray[np.int32] | None,
        bias: Sequence[tuple[int, float]],
        allowed: NDArray[np.int32] | None,
        banned: Sequence[int],
    ) -> None: ...

class Sampler:
    def __init__(self, pool: Pool, logits: Buffer, rows: int, /) -> None: ...
    def sample(self, draws: Sequence[Draw], /) -> list[int | None]: ...
    def distribution(self, draw: Draw, out: NDArray[np.float32]) -> None: ...
    def score(self, questions: Sequence[tuple[int, int, int]], /) -> list[tuple[float, list[tuple[int, float]]]]: ...

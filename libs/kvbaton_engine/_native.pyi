"""The CPU kernels. csrc/program.h and csrc/sampler.h say what each call does. A bad value raises ValueError."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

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
    def __init__(self, tokens: int, width: int, rounded: bool, selected: bool, rows_per_token: int = 1) -> None: ...
    def array(self) -> NDArray[np.float32]: ...

class Matrix:
    def __init__(
        self, format: str, planes: Sequence[NDArray[Any]], block: int, bits: int = 0, order: Sequence[int] = ()
    ) -> None: ...

def quantize(
    isa: str, weights: NDArray[np.uint16], bits: int, codes: NDArray[np.uint8], scales: NDArray[np.float32]
) -> None: ...

class CacheGroup:
    def __init__(
        self, kv: NDArray[np.uint16 | np.uint8 | np.float32], window: int | None, scales: Sequence[float]
    ) -> None: ...

class Routing:
    def __init__(self, experts: int, top_k: int, renormalise: bool, first_own: int, own: int) -> None: ...
    def load(self) -> list[int]: ...

class ActivationKind(Enum):
    silu = 0
    gelu_tanh = 1
    sigmoid = 2
    clamped_swiglu = 3

class Activation:
    def __init__(self, kind: ActivationKind, alpha: float = 0.0, limit: float = 0.0) -> None: ...

class DeltaShape:
    def __init__(self, key_dim: int, value_dim: int, values_per_key: int, taps: int) -> None: ...

_Vector = NDArray[np.float32]

class Program:
    def __init__(self, pool: Pool, cache_groups: Sequence[CacheGroup], max_tokens: int) -> None: ...
    def embed(self, table: Matrix, vocab_size: int, out: Buffer) -> None: ...
    def angles(self, frequencies: Sequence[float], magnitude: float, out: Buffer) -> None: ...
    def rms_norm(
        self, x: Buffer, weight: _Vector | None, offset: float, eps: float, head_dim: int, out: Buffer
    ) -> None: ...
    def scale(self, x: Buffer, by: _Vector, out: Buffer) -> None: ...
    def gate(self, x: Buffer, gates: Buffer, activation: Activation, out: Buffer) -> None: ...
    def soft_cap(self, x: Buffer, cap: float, out: Buffer) -> None: ...
    def copy(self, x: Buffer, column: int, out: Buffer) -> None: ...
    def scale_add(self, x: Buffer, column: int, factor: float, residual: Buffer | None, out: Buffer) -> None: ...
    def linear(
        self, x: Buffer, matrix: Matrix, bias: _Vector | None, factor: float, residual: Buffer | None, out: Buffer
    ) -> None: ...
    def glu(self, x: Buffer, matrix: Matrix, bias: _Vector | None, activation: Activation, out: Buffer) -> None: ...
    def head_linear(self, x: Buffer, matrix: Matrix, heads: int, kept: int, out: Buffer) -> None: ...
    def store_kv(
        self,
        qkv: Buffer,
        q_norm: _Vector | None,
        k_norm: _Vector | None,
        offset: float,
        eps: float,
        angles: Buffer | None,
        group: int,
        layer: int,
        out: Buffer | None,
    ) -> None: ...
    def attend(
        self, queries: Buffer, group: int, layer: int, scale: float, causal: bool, sinks: _Vector | None, out: Buffer
    ) -> None: ...
    def gated_delta(
        self,
        qkv: Buffer,
        ba: Buffer,
        shape: DeltaShape,
        convolution: _Vector,
        a_log: _Vector,
        dt_bias: _Vector,
        group: int,
        layer: int,
        out: Buffer,
    ) -> None: ...
    def dispatch(
        self,
        x: Buffer,
        logits: Buffer,
        routing: Routing,
        bias: _Vector | None,
        groups: int,
        top_groups: int,
        scales: _Vector | None,
        out: Buffer,
    ) -> None: ...
    def expert_linear(
        self,
        x: Buffer,
        routing: Routing,
        matrices: Sequence[Matrix],
        biases: Sequence[_Vector],
        activation: Activation,
        out: Buffer,
    ) -> None: ...
    def assemble(
        self, x: Buffer, routing: Routing, pieces: Sequence[tuple[int, int, int, int, int]], out: Buffer
    ) -> None: ...
    def combine(self, x: Buffer, routing: Routing, factor: float, residual: Buffer | None, out: Buffer) -> None: ...
    def run(self, spans: Sequence[tuple[Sequence[int], int, Sequence[Sequence[int]], int]], /) -> None: ...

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
    def score(
        self, questions: Sequence[tuple[int, int, int, Draw | None]], /
    ) -> list[tuple[float, list[tuple[int, float]]]]: ...

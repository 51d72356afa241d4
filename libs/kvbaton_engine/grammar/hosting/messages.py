"""What a worker and its grammar processes tell each other. Messages are pickled, over sockets that only they have.

A forked process first sends its pid. In place of any reply, a process may send a Failure.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import Failure
from kvbaton_engine.grammar.compiler import BackendName
from kvbaton_engine.grammar.matcher import Mask

# The mask for a choice's next token, then the one after each draft, for as long as the grammar allows the drafts.
# A Failure ends the list where the grammar cannot be followed. It fails the choice only if the choice gets there.
Masks = list[Mask | Failure]


@dataclass(frozen=True)
class Budget:
    """Hard limits, for work that the engines' own budgets miss.

    They count CPU time, which a busy machine leaves alone.
    """

    compile_cpu_s: float = 20
    mask_cpu_s: float = 5
    memory_bytes: int = 256 << 20  # for a grammar together with one job's matchers


@dataclass(frozen=True)
class Setup:
    """The first message to the root process, which replies with its pid."""

    backend: BackendName
    vocabulary: Vocabulary
    budget: Budget


@dataclass(frozen=True)
class Compiled:
    """A grammar process's reply to its Grammar."""

    first_mask: Mask
    memory_bytes: int  # the memory that the compiled grammar holds


@dataclass(frozen=True, slots=True)
class MaskRequest:
    """To a job's process, which replies with Masks."""

    choice: int
    committed: Sequence[int]  # since the choice's last request
    drafts: Sequence[int]

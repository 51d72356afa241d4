"""How a model is split among a worker's ranks. Pure arithmetic.

Each pipeline stage takes consecutive layers. The ranks of one stage each compute a slice of every matrix's outputs, and
then all-gather the results. So each sum is computed entirely by one rank, in the same order as with no split. With
expert parallelism, a stage's ranks form groups. Each group takes a range of the experts, and its ranks split those
experts' outputs.
"""

from dataclasses import dataclass, replace

from kvbaton.model.architecture import Architecture, CacheGroup, LatentGroup, StateGroup
from kvbaton.setup_error import SetupError


@dataclass(frozen=True)
class Columns:
    """The columns from `start` to `stop`, of `total`."""

    start: int
    stop: int
    total: int

    @staticmethod
    def of(columns: "int | Columns") -> "Columns":
        """Converts a number n to all of n columns."""
        return Columns(0, columns, columns) if isinstance(columns, int) else columns

    @property
    def width(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model."""

    tensor_size: int = 1
    stages: int = 1
    # Counted from the last stage, so that rank 0, the worker's own process, is where the logits come out.
    rank: int = 0
    expert_size: int = 1  # groups into which a stage's ranks fall, each with its own experts; divides `tensor_size`

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return self.stages - 1 - self.rank // self.tensor_size

    @property
    def expert_tensor_size(self) -> int:
        """The ranks in one group, which are neighbours."""
        return self.tensor_size // self.expert_size

    @property
    def expert_rank(self) -> int:
        """Which group this rank is in."""
        return self.tensor_rank // self.expert_tensor_size

    def layers(self, arch: Architecture) -> range:
        """This stage's layers.

        The last stage also computes the logits, so it gets no more layers than any other, unless layers that share KV
        must stay together there.
        """
        starts = [-(-stage * arch.layers // self.stages) for stage in range(self.stages)]
        if self.stages > 1 and starts[-1] > (latest := _latest_stage_start(arch)):
            starts = [-(-stage * latest // (self.stages - 1)) for stage in range(self.stages)]
        return range(*[*starts, arch.layers][self.stage : self.stage + 2])

    def cache_groups(self, arch: Architecture) -> list[CacheGroup]:
        """Each of the model's groups, with only this rank's layers and its number of heads. It may have no layers."""
        own = self.layers(arch)
        return [
            replace(group, layers=tuple(n for n in group.layers if n in own), kv_heads=len(self.kv_heads(group)))
            for group in arch.cache_groups
        ]

    def moe_layers(self, arch: Architecture) -> list[int]:
        """This rank's layers that have experts."""
        return [layer for layer in self.layers(arch) if arch.moe and layer in arch.moe.layers]

    def kv_heads(self, of: Architecture | CacheGroup) -> range:
        """The KV heads that this rank's query heads read. With more ranks than KV heads, ranks repeat a head."""
        first = self.tensor_rank * of.kv_heads // self.tensor_size
        return range(first, first + max(1, of.kv_heads // self.tensor_size))

    def kv_columns(self, of: Architecture | CacheGroup) -> Columns:
        """This rank's output columns of the K or the V projection."""
        heads = self.kv_heads(of)
        return Columns(heads.start * of.head_dim, heads.stop * of.head_dim, of.kv_heads * of.head_dim)

    def columns(self, total: int) -> Columns:
        """This rank's share of `total` columns. The shares are equal, except that the last may be smaller."""
        each = -(-total // self.tensor_size)
        return Columns(self.tensor_rank * each, min(total, (self.tensor_rank + 1) * each), total)

    def experts(self, count: int) -> range:
        """The experts that this rank's group holds. The groups' shares differ by one at most."""
        return range(*(group * count // self.expert_size for group in (self.expert_rank, self.expert_rank + 1)))

    def expert_columns(self, total: int) -> Columns:
        """This rank's output columns of each matrix of its group's experts."""
        return Shard(self.expert_tensor_size, rank=self.tensor_rank).columns(total)


WHOLE = Shard()


def shards(
    arch: Architecture,
    tensor_size: int,
    stages: int,
    expert_size: int | None = None,
    expert_tensor_size: int | None = None,
) -> list[Shard]:
    """Each rank's shard, in rank order. A split that cannot work is refused, with the sizes that would."""
    if tensor_size not in (sizes := tensor_sizes(arch)):
        kept = dict.fromkeys(
            f"{group.kv_heads} {'linear attention key' if isinstance(group, StateGroup) else 'KV'} heads"
            for group in arch.cache_groups
            if not isinstance(group, LatentGroup)
        )
        raise SetupError(
            f"tensor_parallel_size {tensor_size} cannot split this model's "
            f"{' and '.join([f'{arch.heads} attention heads', *kept])}; these sizes can: {', '.join(map(str, sizes))}"
        )
    if stages > (most := _latest_stage_start(arch) + 1):
        sharing = (
            f", of which the last {arch.layers - most + 1} share KV and count as one" if most < arch.layers else ""
        )
        raise SetupError(
            f"pipeline_parallel_size {stages} is more than this model's {arch.layers} layers{sharing}; "
            f"any size from 1 to {most} works"
        )
    expert_size = _expert_size(arch, tensor_size, expert_size, expert_tensor_size)
    return [Shard(tensor_size, stages, rank, expert_size) for rank in range(tensor_size * stages)]


def tensor_sizes(arch: Architecture) -> list[int]:
    """The tensor parallel sizes that can split this model.

    Each rank needs an equal number of query heads, whole KV heads for them, and some columns of each matrix.
    """

    def splits(group: CacheGroup, size: int) -> bool:
        """Several ranks may hold the same KV head, but not the same head of a recurrent state."""
        return group.kv_heads % size == 0 or (size % group.kv_heads == 0 and not isinstance(group, StateGroup))

    return [
        size
        for size in range(1, arch.heads + 1)
        if arch.heads % size == 0
        and all(splits(group, size) for group in arch.cache_groups)
        and all(Shard(size, rank=size - 1).columns(width).width > 0 for width in arch.split_widths)
    ]


def expert_sizes(arch: Architecture, tensor_size: int) -> list[int]:
    """The expert parallel sizes that work: equal groups, each with an expert, and some columns for every rank."""
    if arch.moe is None:
        return [1]
    return [
        size
        for size in range(1, min(tensor_size, arch.moe.experts) + 1)
        if tensor_size % size == 0
        and all(
            Shard(tensor_size, rank=tensor_size - 1, expert_size=size).expert_columns(width).width > 0
            for width in (arch.hidden_size, arch.moe.intermediate_size)
        )
    ]


def _latest_stage_start(arch: Architecture) -> int:
    """The latest layer at which the last stage may begin. Layers that share KV must all be on that stage."""
    return min((group.layers[-1] for group in arch.cache_groups if group.borrowers), default=arch.layers - 1)


def _expert_size(arch: Architecture, tensor_size: int, expert_size: int | None, expert_tensor_size: int | None) -> int:
    """As in TensorRT-LLM, the two sizes multiply to `tensor_size`. With neither given, every rank has every expert."""
    keys = {"moe_expert_parallel_size": expert_size, "moe_tensor_parallel_size": expert_tensor_size}
    given = " with ".join(f"{key} {size}" for key, size in keys.items() if size)
    if arch.moe is None:
        if any(size not in (None, 1) for size in keys.values()):
            raise SetupError(f"{given} cannot split this model, which has no experts; only 1 works")
        return 1
    size = expert_size or tensor_size // (expert_tensor_size or tensor_size)
    sizes = expert_sizes(arch, tensor_size)
    if size in sizes and expert_tensor_size in (None, tensor_size // size):
        return size
    pairs = ", ".join(f"{each} x {tensor_size // each}" for each in sizes) or "none"
    raise SetupError(
        f"{given or f'moe_tensor_parallel_size {tensor_size}'} cannot split this model's {arch.moe.experts} experts "
        f"under tensor_parallel_size {tensor_size}; as {' x '.join(keys)}, these can: {pairs}"
    )

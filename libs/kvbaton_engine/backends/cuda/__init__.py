"""The GPU backend: Triton kernels that sum in a fixed order, which is checked on each GPU at start-up."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture, CacheGroup, StateGroup
from kvbaton.model.sharding import WHOLE, Shard
from kvbaton.setup_error import SetupError
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.base import HeadFunction, Links
from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.cuda.batch import Batch, Caches
from kvbaton_engine.backends.cuda.checks import Report, Verdict, examine, try_flashinfer
from kvbaton_engine.backends.cuda.checks.cache import passing_verdict
from kvbaton_engine.backends.cuda.checks.rig import TOKENS, Subject
from kvbaton_engine.backends.cuda.chip import Chip, driver_release
from kvbaton_engine.backends.cuda.device import Heartbeat, current, wait
from kvbaton_engine.backends.cuda.flashinfer_attention import flashinfer_release
from kvbaton_engine.backends.cuda.graphs import GraphSizes, graph_capture
from kvbaton_engine.backends.cuda.head import CudaHead
from kvbaton_engine.backends.cuda.launcher import Choices, Launcher, batch_size, batch_sizes
from kvbaton_engine.backends.cuda.logits import warm_up
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.backends.cuda.ops import CudaOps, ModelFunction
from kvbaton_engine.backends.cuda.pool import CudaPool
from kvbaton_engine.backends.cuda.tables import BatchLimits
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.head_files import HeadFiles
from kvbaton_engine.models.registry import forward
from kvbaton_engine.weights.disk_cache import identified
from kvbaton_engine.weights.registry import held_bytes

log = logging.getLogger(__name__)

_HASHING_SHARE = 0.5  # of a load's time
# Tiles are tuned for up to so many rows of logits, so more would compile nothing new, and could take gigabytes.
_REHEARSED_LOGITS = batch_size(TOKENS)
_SMALLER_POOL = "stop what else uses it, or lower kv_cache_config.free_gpu_memory_fraction"


class CudaBackend:
    """The first model that it loads is the target. Drafters always use Triton's attention.

    On the device "cpu", it runs in Triton's interpreter.
    """

    asynchronous = True
    # Raise it with any change that moves a bit of any result: workers that differ in it refuse to pair.
    numerics = 2

    def __init__(self, device: str, config: WorkerConfig, graphs: GraphSizes, attention: str = "auto") -> None:
        """`attention` is "flashinfer", or "triton", which "auto" also means.

        The two give different bits, so no timing may choose between them: workers that differed could not pair.
        """
        self.device, self._device = device, torch.device(device)
        self._config, self._flashinfer, self._sizes = config, attention == "flashinfer", graphs
        self._has_target = False
        self._on_gpu = self._device.type == "cuda"
        self._card, self._chip = "Triton's interpreter", Chip.of(self._device)
        self.checks_itself = self._on_gpu  # the checks would take the interpreter minutes
        if self._on_gpu:
            self._card = f"{device} ({torch.cuda.get_device_name(self._device)})"
            self._check_capability(config.kv_cache_config.dtype == "fp8")
            torch.cuda.set_device(self._device)
        self._capture, self._heartbeat = graph_capture(self._device), Heartbeat(self._device)
        self._attention = flashinfer_release() if self._flashinfer else "triton"

    @property
    def name(self) -> str:
        """The name for the fingerprint.

        It includes the chip and the compilers, since those can change a sum's order.
        """
        chip = f"sm_{self._chip.capability}" if self._on_gpu else "interpreter"
        return f"cuda {chip}, {self._chip.compilers}, {self._attention} attention"

    @property
    def summary(self) -> str:
        sizes = () if self._flashinfer else self._sizes.rows
        graphs = f"graphs for up to {sizes[-1]} tokens" if sizes else "no graphs"
        return f"CUDA kernels on {self._card}, with {self._attention} attention and {graphs}"

    def progress(self) -> int:
        return self._heartbeat.count()

    def gpu(self, rank: int) -> str:
        if not self._on_gpu:
            return ""
        return str(torch.cuda.get_device_properties((self._device.index + rank) % torch.cuda.device_count()).uuid)

    def gpu_share(self, ranks_on_host: int) -> int | None:
        """This rank's share of the GPU's total memory, at most what is free.

        Ranks that share a GPU may start in any order.
        """
        if not self._on_gpu:
            return None
        free, total = torch.cuda.mem_get_info(self._device)
        return min(free, total // -(-ranks_on_host // torch.cuda.device_count()))

    def kv_pool(self, layout: KvLayout, memory: Any) -> CudaPool:
        """`memory` is a `GpuMemory`, or in the interpreter any buffer."""
        if not self._on_gpu:
            return CudaPool(layout, torch.frombuffer(memory, dtype=torch.uint8))
        with current(self._device):
            shared = torch.as_tensor(memory, device=self._device)
        assert shared.data_ptr() == memory.address, "torch has copied the pool instead of sharing it"
        return CudaPool(layout, shared)

    def load(
        self,
        folder: Path,
        architecture: Architecture,
        kv: Sequence[torch.Tensor],
        max_tokens: int,
        progress: Callable[[float], None],
        capture: Sequence[int] = (),
        links: Links | None = None,
    ) -> CudaModel:
        """The input of each layer N in `capture` is kept, as the model's result `hidden.N`."""
        shard = links.shard if links else WHOLE
        caches = _caches(architecture, shard, kv)
        self._check_capability("fp8" in architecture.quantization)
        checkpoint = open_checkpoint(folder, architecture)
        expected = held_bytes(checkpoint) / (shard.tensor_size * shard.stages)

        def on_read(loaded: int) -> None:
            progress(_HASHING_SHARE + (1 - _HASHING_SHARE) * min(1, loaded / expected))

        function = partial(forward, arch=architecture, capture=capture, shard=shard)
        with identified(checkpoint, lambda share: progress(_HASHING_SHARE * share)) as digest, self._loading():
            weights = Weights(checkpoint, self._device, on_read)
            flashinfer, self._has_target = self._flashinfer and not self._has_target, True
            # A stage's sends wait on its neighbour, which a capture cannot do.
            graphs = bool(self._sizes.rows) and shard.stages == 1 and not flashinfer
            subject = Subject(function, weights, caches, shard, max_tokens, self._chip, graphs)
            choices = self._choose(subject, (digest, architecture, capture), flashinfer)
            model = self.compile(function, weights, caches, max_tokens, digest, links, choices)
            if graphs:
                model.capture(self._sizes, self._capture)
            if shard.rank == 0:
                warm_up(architecture.vocab_size, self._device)
            wait(self._device)
        progress(1.0)
        return model

    def load_head(
        self, head: HeadFiles, functions: Sequence[HeadFunction], kv: Sequence[torch.Tensor], max_tokens: int
    ) -> CudaHead:
        weights, caches = Weights(head.checkpoint, self._device), _caches(head.architecture, WHOLE, kv)
        with identified(head.checkpoint, lambda _: None) as digest, self._loading():
            programs = {}
            for function in functions:
                bound, graphs = head.bind(function), bool(self._sizes.rows)
                subject = Subject(bound, weights, caches, WHOLE, max_tokens, self._chip, graphs)
                choices = self._choose(subject, (digest, head.architecture, function.__module__, function.__name__))
                programs[function] = self.compile(bound, weights, caches, max_tokens, digest, choices=choices)
            for program in programs.values():
                if program.writes_kv:  # the others are a kernel or two, which a graph would not speed up
                    program.capture(self._sizes, self._capture)
            wait(self._device)
        return CudaHead(head, programs, digest, self._device)

    def compile(
        self,
        function: ModelFunction,
        weights: Weights,
        caches: Caches,
        max_tokens: int,
        digest: str = "",
        links: Links | None = None,
        choices: Choices | None = None,
    ) -> CudaModel:
        """Loads any model that is written in `Ops`."""
        batch = Batch(caches, BatchLimits(max_tokens, self._config.max_batch_size, self._config.max_seq_len))
        launcher = Launcher(self._chip, choices or Choices())
        ops = CudaOps(batch, weights, links.shard if links else WHOLE, launcher, self._heartbeat)
        if self.checks_itself:
            for rows in batch_sizes(max_tokens):  # so that no request waits for a kernel to be compiled or loaded
                batch.rehearse(rows, _REHEARSED_LOGITS)
                ops.plan()
                ops.run(function)
        return CudaModel(function, ops, batch, digest, links)

    def check(self, folder: Path, architecture: Architecture, shard: Shard, report: Report) -> list[Check]:
        """Runs a rank's start-up checks, ignoring cached results.

        It also tries FlashInfer if that was not asked for.
        """
        self._check_capability("fp8" in architecture.quantization)
        cache = self._config.kv_cache_config

        def no_blocks(group: CacheGroup) -> torch.Tensor:
            tokens, dtype = cache.tokens_per_block, torch.float8_e4m3fn if cache.dtype == "fp8" else torch.bfloat16
            if isinstance(group, StateGroup):
                tokens, dtype = 1, torch.float32
            shape = (0, len(group.layers), group.vectors, group.kv_heads, tokens, group.head_dim)
            return torch.empty(shape, dtype=dtype, device=self._device)

        caches = [(group, no_blocks(group)) for group in shard.cache_groups(architecture)]
        weights = Weights(open_checkpoint(folder, architecture), self._device)
        graphs = bool(self._sizes.rows) and shard.stages == 1 and not self._flashinfer
        function = partial(forward, arch=architecture, shard=shard)
        subject = Subject(function, weights, caches, shard, self._config.max_num_tokens, self._chip, graphs)
        with self._loading("stop what else uses it, such as a running cluster, or split or quantise the model"):
            checks = examine(subject, self._flashinfer, report).checks
            if not self._flashinfer:
                checks.append(try_flashinfer(subject))
                report(checks[-1])
        return checks

    @contextmanager
    def _loading(self, remedy: str = _SMALLER_POOL) -> Iterator[None]:
        """Makes this GPU the thread's current one, and says what to do if its memory runs out."""
        try:
            with current(self._device):
                yield
        except torch.OutOfMemoryError as error:
            raise SetupError(f"{self._card} ran out of memory; {remedy}. {error}") from None

    def _choose(self, subject: Subject, model: object, flashinfer: bool = False) -> Choices:
        """The kernel variants that have passed their checks on this GPU.

        The `repr` of `model` is part of the cache key.
        """
        if not self.checks_itself:
            return Choices(flashinfer=flashinfer)

        def examine_now() -> Verdict:
            log.info("checking and tuning the kernels on %s, once for this model and build", self._card)
            return examine(subject, flashinfer)

        shapes = [(group, kv.shape[1:], kv.dtype) for group, kv in subject.caches]
        key = (
            self.gpu(0),
            driver_release(),
            self.name,
            model,
            shapes,
            subject.shard,
            subject.max_tokens,
            subject.graphs,
        )
        verdict = passing_verdict((key, flashinfer), examine_now, self._card)
        for check in verdict.checks:
            if not check.passed:
                log.warning("using slower kernels, since this check failed: %s: %s", check.name, check.detail)
        return verdict.choices

    def _check_capability(self, fp8: bool) -> None:
        needs, least = ("FP8", 89) if fp8 else ("bf16", 80)
        if self._chip.capability < least:
            raise SetupError(
                f"{needs} needs compute capability {least / 10}, but {self._card} has {self._chip.capability / 10}; "
                "set KVBATON_BACKEND=native to use the CPU"
            )


def check_model(
    folder: Path,
    architecture: Architecture,
    config: WorkerConfig,
    *,
    shard: Shard = WHOLE,
    device: str = "cuda:0",
    attention: str = "auto",
    report: Report = lambda _: None,
) -> list[Check]:
    """For `kvbaton doctor`: the checks that a worker makes at start, with no cache of their results."""
    return CudaBackend(device, config, GraphSizes.of(config), attention).check(folder, architecture, shard, report)


def _caches(architecture: Architecture, shard: Shard, kv: Sequence[torch.Tensor]) -> Caches:
    groups = shard.cache_groups(architecture)
    if len(kv) != len(groups):
        raise ValueError(f"the model has {len(groups)} cache groups, not {len(kv)}")
    for group, region in zip(groups, kv, strict=True):
        fit = (len(group.layers), group.vectors, group.kv_heads, group.head_dim)
        if region.shape[1:4] + region.shape[5:] != fit:
            raise ValueError(f"a cache of shape {region.shape} does not fit (layers, vectors, heads, head_dim) = {fit}")
    return list(zip(groups, kv, strict=True))

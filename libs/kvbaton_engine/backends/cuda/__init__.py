"""The GPU backend: Triton kernels that sum in a fixed order, and FlashInfer's attention where it proves exact."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import WHOLE, Shard
from kvbaton.setup_error import SetupError
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.base import HeadFunction, Links
from kvbaton_engine.backends.cuda.attention import MakeAttention, TritonAttention
from kvbaton_engine.backends.cuda.batch import Batch, BatchLimits, Caches
from kvbaton_engine.backends.cuda.device import Heartbeat, current, wait
from kvbaton_engine.backends.cuda.flashinfer_attention import FlashInferAttention
from kvbaton_engine.backends.cuda.graphs import Capture, GraphSizes, cuda_capture
from kvbaton_engine.backends.cuda.head import CudaHead
from kvbaton_engine.backends.cuda.logits import warm_up
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.backends.cuda.ops import CudaOps, ModelFunction
from kvbaton_engine.backends.cuda.pool import CudaPool
from kvbaton_engine.backends.cuda.self_check import fault
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.head_files import HeadFiles
from kvbaton_engine.models.registry import forward
from kvbaton_engine.weights.disk_cache import identified
from kvbaton_engine.weights.registry import held_bytes

log = logging.getLogger(__name__)

_HASHING_SHARE = 0.5  # of a load's time


class CudaBackend:
    """The first model that it loads is the target. Drafters change no answer, so they always use Triton's attention.

    On the device "cpu", it runs in Triton's interpreter.
    """

    asynchronous = True
    # Raise it with any change that moves a bit of any result: workers that differ in it refuse to pair.
    numerics = 1

    def __init__(self, device: str, config: WorkerConfig, graphs: GraphSizes, attention: str = "auto") -> None:
        """`attention` is "flashinfer", "triton", or "auto" for the first of them that proves exact."""
        self.device, self._device = device, torch.device(device)
        self._config, self._wanted, self._sizes = config, attention, graphs
        self._attention = ""  # the target's, once it is chosen
        self._capture: Capture = lambda action: action
        self._on_gpu, self._card, self._chip = self._device.type == "cuda", "Triton's interpreter", "interpreter"
        if self._on_gpu:
            card = torch.cuda.get_device_properties(self._device)
            self._card, self._chip = f"{device} ({card.name})", f"sm_{card.major}{card.minor}"
            _check_capability((card.major, card.minor), config.kv_cache_config.dtype == "fp8", self._card)
            torch.cuda.set_device(self._device)
            self._capture = cuda_capture()
        self._heartbeat = Heartbeat(self._device)

    @property
    def name(self) -> str:
        """Another chip or compiler may order a sum otherwise, so they are part of it."""
        return f"cuda {self._chip}, triton {version('triton')}, {self._attention} attention"

    @property
    def summary(self) -> str:
        graphs = f"graphs for up to {self._sizes.rows[-1]} tokens" if self._sizes.rows else "no graphs"
        return f"CUDA kernels on {self._card}, with {self._attention} attention and {graphs}"

    def progress(self) -> int:
        return self._heartbeat.count()

    def gpu(self, rank: int) -> str:
        if not self._on_gpu:
            return ""
        return str(torch.cuda.get_device_properties((self._device.index + rank) % torch.cuda.device_count()).uuid)

    def gpu_share(self, ranks_on_host: int) -> int | None:
        """Ranks that share a GPU start at any time, so each goes by its size, not by what the others have left."""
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
        if self._on_gpu:
            _check_capability(
                torch.cuda.get_device_capability(self._device), "fp8" in architecture.quantization, self._card
            )
        checkpoint = open_checkpoint(folder, architecture)
        expected = held_bytes(checkpoint) / (shard.tensor_size * shard.stages)

        def on_read(loaded: int) -> None:
            progress(_HASHING_SHARE + (1 - _HASHING_SHARE) * min(1, loaded / expected))

        function = partial(forward, arch=architecture, capture=capture, shard=shard)
        with identified(checkpoint, lambda share: progress(_HASHING_SHARE * share)) as digest, current(self._device):
            weights = Weights(checkpoint, self._device, on_read)
            heads = architecture.heads // shard.tensor_size
            attention = TritonAttention if self._attention else self._choose_attention(caches, heads)
            model = self.compile(function, weights, caches, max_tokens, digest, links, attention)
            if shard.stages == 1:  # a stage's sends wait on its neighbour, which a capture cannot do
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
        with identified(head.checkpoint, lambda _: None) as digest, current(self._device):
            programs = {f: self.compile(head.bind(f), weights, caches, max_tokens, digest) for f in functions}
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
        full_attention: MakeAttention = TritonAttention,
    ) -> CudaModel:
        """Loads any model that is written in `Ops`."""
        batch = Batch(caches, BatchLimits(max_tokens, self._config.max_batch_size, self._config.max_seq_len))
        ops = CudaOps(batch, weights, links.shard if links else WHOLE, full_attention, self._heartbeat)
        return CudaModel(function, ops, batch, digest, links)

    def _choose_attention(self, caches: Caches, heads: int) -> MakeAttention:
        """Checks the kernel of each of the target's cache groups, and returns the one for full attention.

        Groups of which this rank has no layer count too, so that the name is the same under any split.
        """
        kv, windowed = caches[0][1], {group.window is not None for group, _ in caches}
        flashinfer = self._wanted != "triton" and self._accept_flashinfer(kv, heads, False in windowed)
        if self._on_gpu:
            for kind in sorted(windowed - {False} if flashinfer else windowed):
                if problem := fault(TritonAttention, kv, heads, windowed=kind):
                    raise SetupError(
                        f"Triton's attention is not exact on {self._card}: {problem}; set KVBATON_BACKEND=native"
                    )
        if not flashinfer:
            self._attention = "triton"
            return TritonAttention
        self._attention = f"flashinfer {import_module('flashinfer').__version__}"
        if True in windowed:
            self._attention += " full and triton sliding-window"
        return FlashInferAttention

    def _accept_flashinfer(self, kv: torch.Tensor, heads: int, any_full_attention: bool) -> bool:
        problem = _flashinfer_fault(kv, heads) if any_full_attention else "it is not exact with a sliding window"
        if problem and self._wanted == "flashinfer":
            raise SetupError(f"KVBATON_ATTENTION is flashinfer, but {problem}")
        if problem:
            log.warning("using Triton's attention instead of FlashInfer's: %s", problem)
        return not problem


def _caches(architecture: Architecture, shard: Shard, kv: Sequence[torch.Tensor]) -> Caches:
    stage, caches = shard.layers(architecture), []
    if len(kv) != len(architecture.cache_groups):
        raise ValueError(f"the model has {len(architecture.cache_groups)} cache groups, not {len(kv)}")
    for group, region in zip(architecture.cache_groups, kv, strict=True):
        layers = tuple(layer for layer in group.layers if layer in stage)
        fit = (len(layers), 2, len(shard.kv_heads(architecture)), architecture.head_dim)
        if region.shape[1:4] + region.shape[5:] != fit:
            raise ValueError(f"a KV cache of shape {region.shape} does not fit (layers, 2, KV heads, head_dim) = {fit}")
        caches.append((replace(group, layers=layers), region))
    return caches


def _flashinfer_fault(kv: torch.Tensor, heads: int) -> str | None:
    if not find_spec("flashinfer"):
        return "it is not installed"
    if kv.shape[5] not in (64, 128, 256):
        return f"it has no kernel for head_dim {kv.shape[5]}"
    log.info("checking FlashInfer's attention; its first use on a host compiles it, which takes minutes")
    try:
        return fault(FlashInferAttention, kv, heads)
    except Exception as error:  # it builds its kernels here, with a compiler that may be missing
        return f"it failed to run ({type(error).__name__}: {error})"


def _check_capability(capability: tuple[int, int], fp8: bool, card: str) -> None:
    needs, least = ("FP8", (8, 9)) if fp8 else ("bf16", (8, 0))
    if capability < least:
        raise SetupError(
            f"{needs} needs compute capability {least[0]}.{least[1]}, but {card} has {capability[0]}.{capability[1]}; "
            "set KVBATON_BACKEND=native to use the CPU"
        )

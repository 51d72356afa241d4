"""From `speculative_config` to a drafter, in two steps: the pool must be laid out before a model can be loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kvbaton.config import SpeculativeConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.hub import fetch_model
from kvbaton.setup_error import SetupError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_engine.backends.base import Backend
from kvbaton_engine.backends.native.recorder import check_tensors
from kvbaton_engine.kv_cache.groups import DRAFT
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.eagle3 import eagle3, fuse
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.speculative.base import Drafter
from kvbaton_engine.speculative.draft_target import DraftTarget
from kvbaton_engine.speculative.eagle3 import Eagle3
from kvbaton_engine.speculative.ngram import NGram
from kvbaton_engine.speculative.suffix_automaton import SuffixDrafter
from kvbaton_engine.weights.registry import held_bytes
from kvbaton_engine.weights.stamps import FolderStamp


@dataclass(frozen=True)
class DrafterPlan:
    # Given the backend, the pool and the most tokens in a pass: the drafter, and the fingerprint of its KV.
    load: Callable[[Backend, KvPool, int], tuple[Drafter, str]]
    weight_bytes: int = 0
    model: Architecture | None = None  # if it keeps KV: its cache groups join the target's
    captured: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    files: FolderStamp | None = None  # its own, as they were before any was read

    @property
    def lookahead(self) -> int:
        """A drafter that reads the target's state at a position pairs it with the next token."""
        return 1 if self.captured else 0


def plan_drafter(config: SpeculativeConfig, target: Path, vocabulary: Vocabulary) -> DrafterPlan:
    if config.decoding_type == "NGram":
        return DrafterPlan(lambda *_: (NGram(config.max_matching_ngram_size or 4), ""))
    if config.decoding_type == "SA":
        size = config.max_matching_ngram_size
        return DrafterPlan(lambda *_: (SuffixDrafter(None if size == -1 else size), ""))
    assert config.speculative_model is not None
    folder = fetch_model(config.speculative_model)
    files = FolderStamp(folder)
    if config.decoding_type == "Eagle3":
        plan = _plan_eagle3(config, Head.load(folder, target, config.eagle3_layers_to_capture))
    else:
        plan = _plan_draft_target(config, folder, vocabulary)
    return replace(plan, files=files)


def _plan_eagle3(config: SpeculativeConfig, head: Head) -> DrafterPlan:
    def load(backend: Backend, kv: KvPool, max_tokens: int) -> tuple[Drafter, str]:
        (region,) = kv.regions_of(DRAFT)
        model = backend.load_head(head, region, max_tokens)
        return Eagle3(model, kv.tokens_per_block, config.use_rejection_sampling), f"{model.digest} {head.constants}"

    for function in (fuse, eagle3):
        check_tensors(partial(function, head=head), head.architecture, head.checkpoint)
    return DrafterPlan(load, held_bytes(head.checkpoint), head.architecture, head.captured)


def _plan_draft_target(config: SpeculativeConfig, folder: Path, vocabulary: Vocabulary) -> DrafterPlan:
    architecture = load_architecture(folder)
    # Models of one family may pad their embeddings to different sizes, and a fine-tune may put tokens in the padding,
    # which otherwise reads as nothing.
    ours, theirs = vocabulary.token_bytes, Vocabulary.load(folder).token_bytes
    shared = min(len(ours), len(theirs))
    clash = any(a and b and a != b for a, b in zip(ours, theirs, strict=False))
    if clash or any(ours[shared:]) or any(theirs[shared:]):
        raise SetupError(f"speculative_model {config.speculative_model} does not have the target's vocabulary")

    def load(backend: Backend, kv: KvPool, max_tokens: int) -> tuple[Drafter, str]:
        model = backend.load(folder, architecture, kv.regions_of(DRAFT), max_tokens, lambda share: None)
        drafter = DraftTarget(model, max_tokens, architecture.max_positions, config.use_rejection_sampling)
        return drafter, f"{model.digest} {architecture.digest} {architecture.rope}"

    checkpoint = open_checkpoint(folder, architecture)
    check_tensors(partial(forward, arch=architecture), architecture, checkpoint)
    return DrafterPlan(load, held_bytes(checkpoint), architecture)

"""Builds a drafter from `speculative_config`. It is planned first and loaded later, once the pool has been laid out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kvbaton.config import SpeculativeConfig, WorkerConfig
from kvbaton.config.schema import BLOCK_DRAFTERS, BLOCK_HEAD_KEYS, DEFAULT_DRAFT_LEN
from kvbaton.model.architecture import Architecture
from kvbaton.model.hub import fetch_model
from kvbaton.setup_error import SetupError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_engine.backends.base import Backend, HeadFunction
from kvbaton_engine.backends.native.recorder import check_tensors
from kvbaton_engine.kv_cache.groups import DRAFT
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.models import mtp
from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.head_files import HeadFiles, naming_the_head
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.speculative import block, eagle3
from kvbaton_engine.speculative.base import Drafter
from kvbaton_engine.speculative.draft_target import DraftTarget
from kvbaton_engine.speculative.ngram import NGram
from kvbaton_engine.speculative.suffix_automaton import SuffixDrafter
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.integer_at_load import CONVERSIONS
from kvbaton_engine.weights.registry import held_bytes
from kvbaton_engine.weights.stamps import FolderStamp

# Given the backend, the pool and the most tokens in a pass: the drafter, and the fingerprint of its KV.
Load = Callable[[Backend, KvPool, int], tuple[Drafter, str]]


@dataclass(frozen=True)
class DrafterPlan:
    load: Load
    weight_bytes: int = 0
    model: Architecture | None = None  # if it keeps KV: its cache groups join the target's
    captured: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    lookahead: int = 0  # 1 if its KV at a position depends on the next token
    block_size: int = 0  # the positions that it runs at once, if it drafts in one pass
    max_drafts: int = DEFAULT_DRAFT_LEN
    files: FolderStamp | None = None  # the state of the drafter's own files before any was read

    @property
    def slots(self) -> int:
        """The positions past a step's tokens at which it may write KV."""
        return (self.block_size or self.max_drafts) if self.model else 0


def plan_drafter(
    config: SpeculativeConfig, target: Checkpoint, vocabulary: Vocabulary, max_seq_len: int
) -> DrafterPlan:
    """Plans the drafter without loading it.

    `max_seq_len` picks a LongRoPE drafter's factors, as it does the target's.
    """
    plan = _plan_by_type(config, target, vocabulary, max_seq_len)
    return replace(plan, max_drafts=config.max_draft_len or plan.max_drafts)


def with_draft_length(config: WorkerConfig, target: Path) -> WorkerConfig:
    """Returns the config with `max_draft_len` filled in, if that has to come from a block head's own config."""
    drafter = config.speculative_config
    if not drafter or drafter.max_draft_len or drafter.decoding_type not in BLOCK_DRAFTERS:
        return config
    drafter = drafter.model_copy(update={"max_draft_len": _load_block_head(drafter, target).drafts})
    return config.model_copy(update={"speculative_config": drafter})


def _plan_by_type(
    config: SpeculativeConfig, target: Checkpoint, vocabulary: Vocabulary, max_seq_len: int
) -> DrafterPlan:
    if config.decoding_type == "NGram":
        return DrafterPlan(lambda *_: (NGram(config.max_matching_ngram_size or 4), ""))
    if config.decoding_type == "SA":
        size = config.max_matching_ngram_size
        return DrafterPlan(lambda *_: (SuffixDrafter(None if size == -1 else size), ""))
    folder = fetch_model(config.speculative_model) if config.speculative_model else target.folder
    files = FolderStamp(folder)
    convert = target.convert if target.convert in CONVERSIONS else ""
    if config.decoding_type == "Eagle3":
        eagle = Head.load(folder, target.folder, config.eagle3_layers_to_capture, max_seq_len)
        eagle.checkpoint.convert = convert
        plan = _plan_eagle3(config, eagle, eagle3.FUNCTIONS)
    elif config.decoding_type == "MTP":
        plan = _plan_eagle3(config, _load_mtp(folder, target, max_seq_len), (mtp.fuse, mtp.next_token_layer))
    elif config.decoding_type == "DraftTarget":
        plan = _plan_draft_target(config, folder, vocabulary, max_seq_len, convert)
    else:
        head = _load_block_head(config, target.folder, max_seq_len)
        head.checkpoint.convert = convert
        with naming_the_head(folder):
            plan = _plan_block(config, head)
    return replace(plan, files=files)


def _plan_eagle3(config: SpeculativeConfig, head: Head | mtp.MtpHead, functions: eagle3.Functions) -> DrafterPlan:
    def load(backend: Backend, kv: KvPool, max_tokens: int) -> tuple[Drafter, str]:
        model = eagle3.Eagle3Model(backend, head, kv.regions_of(DRAFT), max_tokens, functions)
        drafter = eagle3.Eagle3(model, kv.tokens_per_block, config.use_rejection_sampling)
        return drafter, f"{model.digest} {head.constants}"

    _check_head(head, functions)
    return DrafterPlan(load, held_bytes(head.checkpoint), head.architecture, head.captured, lookahead=1)


def _load_mtp(folder: Path, target: Checkpoint, max_seq_len: int) -> mtp.MtpHead:
    """`folder` is the target's own, or that of a model of its shape, such as the one that it was tuned from."""
    architecture = _architecture_as_loaded(folder, target.convert, max_seq_len)
    if architecture.digest != load_architecture(target.folder, max_seq_len=max_seq_len).digest:
        raise SetupError(f"with decoding_type MTP, speculative_model {folder} must have the target's architecture")
    return mtp.MtpHead.load(folder, architecture)


def _architecture_as_loaded(folder: Path, convert: str, max_seq_len: int) -> Architecture:
    """A checkpoint is converted only if it is not quantised already."""
    stored = load_architecture(folder, max_seq_len=max_seq_len)
    return load_architecture(folder, convert, max_seq_len) if convert and not stored.quantization else stored


def _load_block_head(config: SpeculativeConfig, target: Path, max_seq_len: int | None = None) -> BlockHead:
    assert config.speculative_model is not None
    overrides = {key: getattr(config, key) for key in BLOCK_HEAD_KEYS}
    return BlockHead.load(fetch_model(config.speculative_model), target, max_seq_len, **overrides)


def _plan_block(config: SpeculativeConfig, head: BlockHead) -> DrafterPlan:
    if head.markov_rank and config.decoding_type == "DFlash":
        raise SetupError("it has a Markov head, so its decoding_type is DSpark, not DFlash")
    if (config.max_draft_len or 0) > head.drafts:
        raise SetupError(
            f"max_draft_len is {config.max_draft_len}, but a block_size of {head.block_size} gives only {head.drafts}"
        )

    def load(backend: Backend, kv: KvPool, max_tokens: int) -> tuple[Drafter, str]:
        model = block.BlockModel(backend, head, kv.regions_of(DRAFT), max_tokens)
        # To cut a proposal by its confidences, the host would have to wait for them.
        confident = head.confidence and config.adaptive and not backend.asynchronous
        drafter = block.BlockDrafter(model, kv.tokens_per_block, config.use_rejection_sampling, confident)
        return drafter, f"{model.digest} {head.constants}"

    head.refuse_unread(_check_head(head, block.functions(head)))
    plan = DrafterPlan(load, held_bytes(head.checkpoint), head.architecture, head.captured)
    return replace(plan, block_size=head.block_size, max_drafts=head.drafts)


def _check_head(head: HeadFiles, functions: Sequence[HeadFunction]) -> set[str]:
    """Returns the names of the tensors that the functions read."""
    return {name for each in functions for name in check_tensors(head.bind(each), head.architecture, head.checkpoint)}


def _plan_draft_target(
    config: SpeculativeConfig, folder: Path, vocabulary: Vocabulary, max_seq_len: int, convert: str
) -> DrafterPlan:
    architecture = _architecture_as_loaded(folder, convert, max_seq_len)
    # Models of one family may pad their embeddings to different sizes, and a fine-tune may put tokens in the padding. A
    # padding token has no bytes, so it clashes with nothing.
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

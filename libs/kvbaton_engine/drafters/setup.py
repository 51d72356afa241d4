"""From `speculative_config` to a drafter, in two steps: the pool must be laid out before a model can be loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvbaton.architecture import Architecture
from kvbaton.config import SpeculativeConfig
from kvbaton.hub import fetch_model
from kvbaton.setup_error import SetupError
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.backends.base import Backend
from kvbaton_engine.drafters.base import Drafter
from kvbaton_engine.drafters.draft_target import DraftTarget
from kvbaton_engine.drafters.ngram import NGram
from kvbaton_engine.kv_pool import KvPool
from kvbaton_engine.layout import DRAFT, RegionShape


@dataclass(frozen=True)
class DrafterPlan:
    # Given the backend, the pool and the most tokens in a pass: the drafter, and the fingerprint of its KV.
    load: Callable[[Backend, KvPool, int], tuple[Drafter, str]]
    folder: Path | None = None
    region: RegionShape | None = None


def plan_drafter(config: SpeculativeConfig, vocabulary: Vocabulary) -> DrafterPlan:
    if config.decoding_type == "NGram":
        return DrafterPlan(lambda *_: (NGram(config.max_matching_ngram_size), ""))
    assert config.speculative_model is not None
    return _plan_draft_target(config, fetch_model(config.speculative_model), vocabulary)


def _plan_draft_target(config: SpeculativeConfig, folder: Path, vocabulary: Vocabulary) -> DrafterPlan:
    architecture = Architecture.load(folder)
    # Models of one family may pad their embeddings to different sizes; the padding reads as nothing.
    ours, theirs = vocabulary.token_bytes, Vocabulary.load(folder).token_bytes
    shared = min(len(ours), len(theirs))
    if ours[:shared] != theirs[:shared] or any(ours[shared:]) or any(theirs[shared:]):
        raise SetupError(f"speculative_model {config.speculative_model} does not have the target's vocabulary")

    def load(backend: Backend, kv: KvPool, max_tokens: int) -> tuple[Drafter, str]:
        model = backend.load(folder, architecture, kv.regions[DRAFT], max_tokens, lambda share: None)
        drafter = DraftTarget(model, max_tokens, architecture.max_positions, config.use_rejection_sampling)
        return drafter, f"{model.digest} {architecture.digest} {architecture.rope}"

    return DrafterPlan(load, folder, RegionShape.of(DRAFT, architecture))

"""From a blueprint to an engine that is ready to step, in this process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvbaton.fingerprint import PROTOCOL, short_name
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.worker_pb2 import Counters, Fingerprint
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.backends.base import Backend, Links
from kvbaton_engine.blocks import BlockPool
from kvbaton_engine.drafters.speculation import Speculation
from kvbaton_engine.drafters.width import AdaptiveWidth
from kvbaton_engine.engine import Engine
from kvbaton_engine.grammar.hosting import GrammarCache
from kvbaton_engine.kv_pool import KvPool
from kvbaton_engine.layout import DRAFT, TARGET
from kvbaton_engine.runner import Runner, Tell
from kvbaton_engine.scheduler import Scheduler
from kvbaton_engine.worker.blueprint import Blueprint

Report = Callable[[str], None]  # what start-up is doing, for people


@dataclass(frozen=True)
class Core:
    """A loaded worker of either role."""

    engine: Engine
    vocabulary: Vocabulary
    grammars: GrammarCache
    layouts: Sequence[KvLayout]  # by rank
    fingerprint: Fingerprint
    counters: Counters
    progress: Callable[[], int]  # rises all through a step


def build(
    blueprint: Blueprint,
    backend: Backend,
    kv: KvPool,
    report: Report,
    links: Links | None = None,
    tell: Tell | None = None,
) -> Core:
    """Loads rank 0. `links` and `tell` are its ways to any others."""
    architecture, limits, layout = blueprint.architecture, blueprint.limits, blueprint.layout
    step_tokens, captured = blueprint.step_tokens, blueprint.captured
    lookahead = blueprint.drafter.lookahead if blueprint.drafter else 0
    model = backend.load(
        blueprint.folder,
        architecture,
        kv.regions[TARGET],
        step_tokens,
        lambda share: report(f"loading weights, {share:.0%}"),
        captured,
        links,
    )
    fingerprint = Fingerprint(
        weights=model.digest,
        tokenizer=blueprint.vocabulary.digest,
        architecture=architecture.digest,
        rope=str(architecture.rope),
        quantization=architecture.quantization,
        kv_dtype="fp8" if blueprint.kv_scales else "bfloat16",
        kv_scales=blueprint.kv_scales,
        backend=backend.name,
        numerics=backend.numerics,
        grammar_engine=blueprint.grammar_engine,
        protocol=PROTOCOL,
    )
    written_by = {TARGET: short_name(fingerprint)}

    speculation = None
    if blueprint.drafter and (speculative := blueprint.config.speculative_config):
        report("loading the drafter")
        # A drafter also sees the token that each of a step's answers has just gained.
        drafter, written_by[DRAFT] = blueprint.drafter.load(backend, kv, step_tokens + limits.max_batch_size)
        speculation = Speculation(
            drafter,
            speculative.max_draft_len,
            limits.max_seq_len,
            architecture.vocab_size,
            speculative.use_rejection_sampling,
            AdaptiveWidth(speculative.max_draft_len) if speculative.adaptive else None,
            captured,
        )
    for region in (region for each in blueprint.layouts for region in each.regions):
        region.fingerprint = written_by[region.name]

    counters = Counters()
    scheduler = Scheduler(BlockPool(layout.blocks, layout.tokens_per_block, lookahead), limits, counters)
    runner = Runner(model, kv, speculation, counters, tell)
    engine = Engine(scheduler, runner, not blueprint.config.disable_overlap_scheduler)
    grammars = GrammarCache(blueprint.config.guided_decoding_backend, blueprint.vocabulary)
    return Core(engine, blueprint.vocabulary, grammars, blueprint.layouts, fingerprint, counters, backend.progress)

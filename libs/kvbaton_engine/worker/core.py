"""Loads the model and the drafter that a `WorkerPlan` describes, and builds the engine around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from kvbaton.kv.fingerprint import PROTOCOL, short_name
from kvbaton.model.prefill_work import doubling_position
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.worker_pb2 import Counters, Fingerprint
from kvbaton_engine.backends.base import Backend, Links, load_by_layer
from kvbaton_engine.engine import Engine
from kvbaton_engine.grammar.hosting import GrammarCache
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.groups import DRAFT, TARGET, owner_of
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.runner import Runner, Tell
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.speculative.speculation import Speculation
from kvbaton_engine.speculative.width import AdaptiveWidth
from kvbaton_engine.worker.plan import WorkerPlan

Report = Callable[[str], None]  # receives a progress message for users during start-up


@dataclass(frozen=True)
class Core:
    """A loaded worker of either role."""

    engine: Engine
    vocabulary: Vocabulary
    grammars: GrammarCache
    layouts: Sequence[KvLayout]  # by rank
    fingerprint: Fingerprint
    counters: Counters
    progress: Callable[[], int]  # a counter that keeps rising during a step, so that a hang can be detected
    expert_load: Callable[[], Mapping[int, Sequence[int]]] = dict  # tokens routed, by layer of rank 0's stage


def build(
    plan: WorkerPlan,
    backend: Backend,
    kv: KvPool,
    report: Report,
    links: Links | None = None,
    tell: Tell | None = None,
) -> Core:
    """Loads rank 0. If there are other ranks, `links` exchanges tensors with them, and `tell` sends them each step."""
    architecture, limits, layout = plan.architecture, plan.limits, plan.layout
    step_tokens, captured = plan.step_tokens, plan.captured
    lookahead = plan.drafter.lookahead if plan.drafter else 0
    model = backend.load(
        plan.folder,
        architecture,
        kv.regions_of(TARGET),
        step_tokens,
        lambda share: report(f"loading weights, {share:.0%}"),
        captured,
        links,
    )
    fingerprint = Fingerprint(
        weights=model.digest,
        tokenizer=plan.vocabulary.digest,
        architecture=architecture.digest,
        rope=str(architecture.rope),
        quantization=architecture.quantization,
        kv_dtype="fp8" if plan.kv_scales else "bfloat16",
        kv_scales=plan.kv_scales,
        backend=backend.name,
        numerics=backend.numerics,
        grammar_engine=plan.grammar_engine,
        protocol=PROTOCOL,
    )
    written_by = {TARGET: short_name(fingerprint)}

    costs, speculation = StepCosts(doubling_position(architecture)), None
    if plan.drafter and (speculative := plan.config.speculative_config):
        report("loading the drafter")
        # A drafter also sees the token that each of a step's answers has just gained.
        drafter, written_by[DRAFT] = plan.drafter.load(backend, kv, step_tokens + limits.max_batch_size)
        width = AdaptiveWidth(limits.max_drafts, costs.decodes, one_pass=plan.drafter.block_size > 0)
        speculation = Speculation(
            drafter,
            limits.max_drafts,
            limits.max_seq_len,
            architecture.vocab_size,
            speculative.use_rejection_sampling,
            width if speculative.adaptive else None,
            captured,
        )
    for region in (region for each in plan.layouts for region in each.regions):
        region.fingerprint = written_by[owner_of(region.name)]

    counters = Counters()
    blocks, demand = [region.blocks for region in layout.regions], limits.demand(layout.tokens_per_block)
    scheduler = Scheduler(BlockManager(plan.groups, blocks, demand, lookahead), limits, counters)
    runner = Runner(model, kv, speculation, counters, costs, tell)
    engine = Engine(scheduler, runner, not plan.config.disable_overlap_scheduler)
    grammars = GrammarCache(plan.config.guided_decoding_backend, plan.vocabulary)
    expert_load = partial(load_by_layer, model, architecture, plan.shards[0])
    return Core(engine, plan.vocabulary, grammars, plan.layouts, fingerprint, counters, backend.progress, expert_load)

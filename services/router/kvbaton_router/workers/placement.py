"""Whether ctx or gen should prefill a prompt, by the time that each would take. docs/tuning.md gives the reasons."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple, Protocol, get_args

from kvbaton.model.prefill_work import prefill_work
from kvbaton.v1.worker_pb2 import Outlook
from kvbaton_router.workers.cache_index import CacheIndex, HashedPrompt

# The reasons to prefill on each role. gen's are tried in this order.
GenReason = Literal["cached", "short", "crowd", "spill", "configured", "no_ctx", "trial", "drain"]
CtxReason = Literal["long", "cached", "gen_busy", "unmeasured", "configured", "requested"]
REASONS = {"gen": get_args(GenReason), "ctx": get_args(CtxReason)}

HANDOFF_STEPS = 2  # about what a split adds to a request, in gen's decode steps
BEHIND = 0.25  # ctx counts as behind when its queue takes more than this share of the TTFT target
CROWD = 6  # a gen that shares cores with ctx keeps long prompts too once it is decoding this many answers
CACHE_ADVANTAGE = 2  # a worker's cache decides if the other role has this many times as much to compute


class Prefiller(Protocol):
    outlook: Outlook
    backlog: int  # the `prefill_work` that it has been sent, and has not finished
    cache: CacheIndex


class Placement(NamedTuple):
    reason: GenReason | CtxReason
    gens: Sequence[Prefiller] = ()  # the gens that may prefill; empty if ctx is to
    # The least time to the first token that was predicted for each role.
    ctx_seconds: float | None = None
    gen_seconds: float | None = None


class _Forecast(NamedTuple):
    worker: Prefiller
    work: int
    computing: float  # seconds that the prompt itself takes of the worker
    first_token: float  # seconds from now


def work_for(worker: Prefiller, start: int, end: int) -> int:
    """The `prefill_work` of these positions, in whole units, so that a backlog comes back to exactly 0."""
    doubling = worker.outlook.doubling_position
    return round(prefill_work(start, end, doubling)) if doubling else end - start


def place_by_time(
    prompt: HashedPrompt, length: int, ctxs: Sequence[Prefiller], gens: Sequence[Prefiller], chunked: bool = True
) -> Placement:
    """Chooses the role that prefills a prompt, by predicting each worker's time to the first token.

    `length` includes any output that must be recomputed. `chunked` says whether gen has chunked prefill.
    """
    prices = [worker.outlook.token_seconds for worker in (*ctxs, *gens) if worker.outlook.token_seconds]
    if not prices:
        return Placement("unmeasured")
    usual_price = median(prices)

    def forecast(worker: Prefiller, uncached: int, share: float) -> _Forecast:
        work = work_for(worker, prompt.length - uncached, length)
        price = worker.outlook.token_seconds or usual_price
        return _Forecast(worker, work, work * price, (worker.backlog + work) * price / share if share else math.inf)

    on_ctx = min((forecast(c, c.cache.match(prompt).uncached, 1) for c in ctxs), key=lambda each: each.first_token)
    # The blocks that a gen expects are mostly still to come from ctx, and a prefill there would not wait for them.
    on_gens = [forecast(g, g.cache.match(prompt, expected=False).uncached, g.outlook.slack) for g in gens]
    times = on_ctx.first_token, min(each.first_token for each in on_gens)

    cases = [(gen, reason) for gen in on_gens if (reason := _case_for(gen, on_ctx))]
    for reason in REASONS["gen"]:
        if able := [gen.worker for gen, why in cases if why == reason and _is_able(gen, on_ctx, reason, chunked)]:
            return Placement(reason, able, *times)
    if all(_has_more_cached(on_ctx, gen) for gen in on_gens):
        return Placement("cached", (), *times)
    return Placement("gen_busy" if cases else "long", (), *times)


def _case_for(gen: _Forecast, ctx: _Forecast) -> GenReason | None:
    """Why this gen should prefill, if it has the time."""
    if _has_more_cached(gen, ctx):
        return "cached"
    outlook = gen.worker.outlook
    if not _has_more_cached(ctx, gen):
        if gen.computing <= _short_seconds(gen):
            return "short"
        # The prompt then shares each read of the weights with those answers.
        if outlook.shares_cores and outlook.answers >= CROWD:
            return "crowd"
    return "spill" if ctx.first_token - ctx.computing > BEHIND * outlook.ttft_seconds else None


def _is_able(gen: _Forecast, ctx: _Forecast, reason: GenReason, chunked: bool) -> bool:
    """Whether the first token would come about as soon as from ctx, and without too long a pause in gen's streams."""
    outlook = gen.worker.outlook
    if not chunked and gen.computing > outlook.max_pause_seconds / 2:
        return False
    if reason == "spill":
        return gen.first_token < ctx.first_token
    # On shared cores, ctx runs only in the time that gen leaves free, so a busy gen is no reason to use ctx.
    return outlook.shares_cores or gen.first_token <= ctx.first_token + _short_seconds(gen)


def _short_seconds(gen: _Forecast) -> float:
    """The longest prefill that is not worth a split. On shared cores that is more, as ctx slows gen's streams too."""
    outlook = gen.worker.outlook
    return outlook.max_pause_seconds / 2 if outlook.shares_cores else HANDOFF_STEPS * outlook.step_seconds


def _has_more_cached(one: _Forecast, other: _Forecast) -> bool:
    return CACHE_ADVANTAGE * one.work <= other.work

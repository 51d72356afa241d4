"""What a worker tells routers, so that they can predict how a prompt would fare on it."""

from kvbaton.v1.worker_pb2 import Outlook
from kvbaton_engine.engine import Engine
from kvbaton_engine.scheduling.targets import Targets


def outlook_of(engine: Engine, targets: Targets) -> Outlook:
    costs, scheduler = engine.costs, engine.scheduler
    step = costs.decode_seconds(scheduler.running)
    answers = scheduler.running + scheduler.waiting
    places = answers / scheduler.limits.max_batch_size
    # The scarcest of time, batch places and blocks sets the slack. Time spent on prompts slows every stream, so each
    # stream also holds its place and its blocks for that much longer.
    fullest = max(step * scheduler.limits.stages / targets.tpot, places, scheduler.block_manager.fullness)
    return Outlook(
        ttft_seconds=targets.ttft,
        tpot_seconds=targets.tpot,
        max_pause_seconds=targets.max_pause,
        step_seconds=step,
        token_seconds=costs.token_seconds,
        doubling_position=costs.doubling_position,
        slack=max(0, 1 - fullest),
        shares_cores=engine.pacer is not None,
        answers=answers,
    )

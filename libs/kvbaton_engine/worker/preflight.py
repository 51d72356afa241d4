"""The first step of start-up, which `kvbaton check` also runs. It makes every check that needs no weights."""

from collections.abc import Sequence
from pathlib import Path

from kvbaton.config import WorkerConfig
from kvbaton_engine.backends.base import Backend
from kvbaton_engine.backends.choice import choose
from kvbaton_engine.speculative.setup import with_draft_length
from kvbaton_engine.weights.disk_cache import check_cache
from kvbaton_engine.worker.plan import WorkerPlan, plan_worker


def prepare_worker(
    folder: Path,
    config: WorkerConfig,
    workers_on_host: int,
    ranks_on_host: int,
    first_gpu: int = 0,
    cores_fd: int | None = None,
    free_elsewhere: Sequence[int] = (),
) -> tuple[Backend, WorkerPlan]:
    check_cache()
    # The backend needs the draft length, since a GPU captures graphs for steps that verify a whole proposal.
    backend = choose(with_draft_length(config, folder), first_gpu, cores_fd)
    share, alone = backend.gpu_share(ranks_on_host), backend.gpu_share(config.ranks_per_host)
    return backend, plan_worker(folder, config, workers_on_host, share, alone or 0, free_elsewhere)

"""What a job adds to its worker's load."""

from types import SimpleNamespace

from kvbaton.config import ClusterConfig
from kvbaton.v1.common_pb2 import FINISH_REASON_STOP
from kvbaton.v1.job_pb2 import Job, Token, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.dispatch.blame import Trials
from kvbaton_router.dispatch.job_runner import JobRunner
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.workers.culprits import Culprits
from kvbaton_router.workers.link import GenLink
from kvbaton_router.workers.routing import CHOICE_LOAD, LeastLoaded


async def test_a_prompt_weighs_until_its_first_token_and_a_choice_until_it_ends():
    gen = GenLink(0, "127.0.0.1:1", 5, lambda: None)  # never opened
    fleet = SimpleNamespace(open_gens=lambda _: [gen], ctxs=lambda _: [], gen_policy=LeastLoaded(), culprits=Culprits())
    fleet.holders = lambda *_: []
    owner = SimpleNamespace(id="request", request_log=RequestLog(), on_update=lambda *_: None)
    config = ClusterConfig()
    job_runner = JobRunner(owner, fleet, Trials(config, lambda: None), config, Job(prompt=[1] * 5), n=3)
    job_runner.launch(Fingerprint())
    loads = [gen.load]
    for choice in range(3):
        job_runner.on_update(gen, Update(choice=choice, tokens=[Token(id=2)], finish_reason=FINISH_REASON_STOP))
        loads.append(gen.load)
    assert loads == [3 * CHOICE_LOAD + 5, 2 * CHOICE_LOAD, CHOICE_LOAD, 0]

"""One job's way through the workers: one attempt after another, until every choice has ended.

The router journals each choice's committed tokens. An attempt starts from the journal, so a first try and a
resume are the same call, and the workers' exactness makes the seam invisible.
"""

import logging
import math
import secrets
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Protocol

from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError, Unavailable
from kvbaton.kv.block_hash import Name
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH
from kvbaton.v1.job_pb2 import Choice, Job, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.dispatch.blame import Suspicion
from kvbaton_router.dispatch.request_log import Cause, RequestLog
from kvbaton_router.workers.cache_index import HashedPrompt
from kvbaton_router.workers.fleet import Fleet
from kvbaton_router.workers.link import CtxLink, GenLink, Link
from kvbaton_router.workers.routing import CHOICE, PULLED_TOKEN

log = logging.getLogger(__name__)


class Owner(Protocol):
    """The request that a job belongs to."""

    id: str
    request_log: RequestLog

    def on_accepted(self, job_runner: "JobRunner") -> None: ...

    def on_update(self, job_runner: "JobRunner", update: Update) -> None:
        """In order for each choice, and never a token twice."""

    def on_suspended(self, job_runner: "JobRunner") -> None:
        """The attempt has ended early. Another may be launched."""

    def on_failed(self, error: RequestError) -> None: ...


@dataclass
class Attempt:
    """One try at the unfinished choices, under a job id of its own so that a late update is never mistaken."""

    job: Job
    choices: dict[int, Choice]  # as they stood when it began
    fingerprint: Fingerprint
    ctx: CtxLink | None = None
    gen: GenLink | None = None
    sent_to_gen: set[int] = field(default_factory=set)
    needing_ctx: set[int] = field(default_factory=set)  # until gen has spoken for them, or they have ended
    loads: dict[Link, int] = field(default_factory=dict)
    expected: dict[Link, Sequence[Name]] = field(default_factory=dict)  # in each one's cache
    trial_updates: int | None = None  # from when it has its gen to itself: how many more will clear it

    def weigh(self, link: Link, load: int) -> None:
        link.load += load - self.loads.get(link, 0)
        self.loads[link] = load

    def leave(self, link: Link | None) -> None:
        if link:
            link.cancel(self.job.id)
            self.weigh(link, 0)
            link.cache.settle(self.expected.pop(link, ()))


class JobRunner:
    def __init__(self, owner: Owner, fleet: Fleet, config: ClusterConfig, job: Job, n: int) -> None:
        self.job = job
        self._lineage = secrets.token_hex(16)
        self.prompt = HashedPrompt(job)
        self.journal = {index: Choice(index=index) for index in range(n)}  # the unfinished choices
        self.suspicion = Suspicion(config.max_retries)
        self._owner = owner
        self._fleet = fleet
        self._config = config
        self._attempt: Attempt | None = None
        self._cached_tokens: int | None = None  # as the first prefill to finish counted them

    def launch(self, fingerprint: Fingerprint, local: Sequence[GenLink] = ()) -> None:
        """Begins an attempt. gen does the prefill itself if it is among the `local`, or if no ctx can take it."""
        if ban := self._fleet.culprits.find(self.job):
            if ban.seconds_left:
                self._refuse(ban.seconds_left)
                return
            self.suspicion.trial_due = True
        job = copy(self.job)
        job.id, job.lineage, job.request = secrets.token_hex(16), self._lineage, self._owner.id
        self._owner.request_log.launched(job)
        self._attempt = attempt = Attempt(job, {i: copy(choice) for i, choice in self.journal.items()}, fingerprint)
        choices = list(attempt.choices)
        known = len(job.prompt) + max(len(choice.output) for choice in self.journal.values())

        if self.suspicion.trial_due:
            self._ask_for_trial(attempt)
            return
        if self.suspicion.trials_passed:  # which cleared it on gen alone: it may be ctx that it ends
            local = self._fleet.gens(fingerprint)
        if gens := [link for link in self._fleet.open_gens(fingerprint) if link in local]:
            attempt.gen = self._pick_gen(attempt, gens)
        elif ctxs := [link for link in self._fleet.ctxs(fingerprint) if link.status.max_seq_len > known]:
            attempt.ctx = self._fleet.ctx_policy.pick(ctxs, self.prompt)
            attempt.needing_ctx.update(choices)
            attempt.weigh(attempt.ctx, attempt.ctx.cache.match(self.prompt).lacking)
            attempt.expected[attempt.ctx] = attempt.ctx.cache.expect(self.prompt)
            attempt.ctx.prefill(self, job, list(attempt.choices.values()))
            # One token needs no gen. A prompt's scores come only from ctx, and must come before gen's tokens.
            if self._config.schedule_style == "context_first" or job.stop.max_tokens <= 1 or job.score_prompt:
                return
            if self.suspicion.lost_on:  # if it ended ctx, a gen that was waiting for it would compute the prompt too
                return
        self._send_to_gen(attempt, choices)

    def stop(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.leave(attempt.gen)  # first, or it may take the end of its lease for a fault
            attempt.leave(attempt.ctx)
            self._owner.request_log.stopped(attempt.job, attempt.ctx, attempt.gen)

    def suspend(self) -> None:
        self.stop()
        if self.journal:
            self._owner.on_suspended(self)

    def on_update(self, link: Link, update: Update) -> None:
        if (attempt := self._attempt) is None:
            return
        if update.reserved:
            self._begin_trial(attempt)
        elif update.evicted:
            self._move("trial")
        elif (choice := self.journal.get(update.choice)) is None:
            return
        elif update.HasField("failure"):
            self._retry(link, RequestError.from_failure(update.failure))
        elif not update.tokens and not update.finish_reason:
            self._owner.on_accepted(self)
        elif update.finish_reason == FINISH_REASON_LENGTH and update.usage.completion_tokens < self.job.stop.max_tokens:
            self._move(Unavailable(f"the answer has outgrown {link.id}"))  # to a larger gen, or to be refused
        else:
            self._advance(attempt, link, choice, update)
            self._follow_trial(attempt)

    def on_lost(self, link: Link, planned: bool) -> None:
        if planned:
            self._move("drain")
            return
        if self._on_trial:
            ban = self._fleet.culprits.ban(self.job)
            request = self._owner.request_log.id
            log.error(
                "%s was lost with only request %s on it; repeats are refused for %d s", link.id, request, ban.seconds
            )
        self._retry(link, Unavailable(f"{link.id} was lost"))

    @property
    def _on_trial(self) -> bool:
        return self._attempt is not None and self._attempt.trial_updates is not None

    def _refuse(self, seconds: float) -> None:
        message = f"a worker was lost while it ran only this request, which is refused for {math.ceil(seconds)} s more"
        self._owner.on_failed(Unavailable(message))

    def _ask_for_trial(self, attempt: Attempt) -> None:
        """A gen that has failed this job may be broken itself. Among the others, trials keep to as few as they can."""
        if gens := self._roomy(self._fleet.gens(attempt.fingerprint)):
            lost_on = self.suspicion.lost_on
            attempt.gen = min(gens, key=lambda link: (link in lost_on, not link.status.reserved, link.load))
            attempt.gen.reserve(self, attempt.job.id)
        else:
            self.suspend()

    def _begin_trial(self, attempt: Attempt) -> None:
        attempt.trial_updates = self.suspicion.trial_steps * len(attempt.choices)
        self._send_to_gen(attempt, list(attempt.choices))

    def _follow_trial(self, attempt: Attempt) -> None:
        if attempt.trial_updates is None:
            return
        attempt.trial_updates -= 1
        if not attempt.trial_updates or not self.journal:
            self.suspicion.clear()
            self._fleet.culprits.pardon(self.job)
            self._move("trial")

    def _advance(self, attempt: Attempt, link: Link, choice: Choice, update: Update) -> None:
        self._owner.request_log.heard(link, update)
        if self._cached_tokens is None:
            self._cached_tokens = update.usage.cached_tokens
        update.usage.cached_tokens = self._cached_tokens
        if update.prompt:
            attempt.job.score_prompt = False
        if link is attempt.ctx:
            attempt.weigh(link, 0)
            goes_on = not update.finish_reason and choice.index not in attempt.sent_to_gen
            if goes_on and not self._send_to_gen(attempt, [choice.index]):
                return  # the token is not passed on, so the request is still free to change its fingerprint
        if attempt.needing_ctx and (link is attempt.gen or update.finish_reason):
            attempt.needing_ctx.discard(choice.index)
            if not attempt.needing_ctx:
                attempt.leave(attempt.ctx)
        self._add_to_journal(attempt, choice, update)

    def _send_to_gen(self, attempt: Attempt, indices: list[int]) -> bool:
        if attempt.gen is None:
            if not (gens := self._fleet.open_gens(attempt.fingerprint)):
                self.suspend()
                return False
            attempt.gen = self._pick_gen(attempt, gens)
        # A restarted worker's pool may be smaller than the job was planned for. Most answers end long before it fills.
        room = attempt.gen.status.max_seq_len - len(attempt.job.prompt)
        if room > 1 + max(len(choice.output) for choice in attempt.choices.values()):
            attempt.job.stop.max_tokens = min(attempt.job.stop.max_tokens, room)
        job = Job(id=attempt.job.id) if attempt.sent_to_gen else attempt.job
        attempt.sent_to_gen.update(indices)
        self._weigh_gen(attempt)
        choices = [attempt.choices[index] for index in indices]
        attempt.gen.decode(self, job, choices, attempt.ctx.address if attempt.ctx else "")
        return True

    def _pick_gen(self, attempt: Attempt, gens: list[GenLink]) -> GenLink:
        gen = self._fleet.gen_policy.pick(self._roomy(gens), self.prompt, PULLED_TOKEN if attempt.ctx else 1)
        attempt.expected[gen] = gen.cache.expect(self.prompt)
        return gen

    def _roomy(self, gens: list[GenLink]) -> list[GenLink]:
        """Those that can hold the whole answer, if any can."""
        longest = len(self.job.prompt) + self.job.stop.max_tokens
        return [link for link in gens if link.status.max_seq_len >= longest] or gens

    def _weigh_gen(self, attempt: Attempt) -> None:
        if attempt.gen:
            attempt.weigh(attempt.gen, CHOICE * len(self.journal.keys() & attempt.sent_to_gen))

    def _add_to_journal(self, attempt: Attempt, choice: Choice, update: Update) -> None:
        """ctx and gen both report the first token; whichever comes first is passed on."""
        if repeated := len(choice.output) - update.offset:
            del update.tokens[:repeated]
            update.offset += repeated
            if not update.tokens:
                return
        if update.prompt:
            self.job.score_prompt = False
        for token in update.tokens[:]:  # a list; protobuf's own iteration ends in an exception, which is slow
            choice.output.append(token.id)
        choice.usage.CopyFrom(update.usage)
        if update.finish_reason:
            del self.journal[choice.index]
            self._weigh_gen(attempt)
        if not self.journal:
            self.stop()
        self._owner.on_update(self, update)

    def _retry(self, link: Link, error: RequestError) -> None:
        """Only a job that had the worker to itself is failed for that worker's fault."""
        if error.status is not StatusCode.UNAVAILABLE or not self._config.max_retries:
            self._owner.on_failed(error)
        elif self._on_trial:
            self._owner.on_failed(
                Unavailable(f"{error.message} while it ran only this request, the last of max_retries")
            )
        else:
            self.suspicion.note_loss(link)
            log.debug("moving a request: %s", error.message)
            self._move(error)

    def _move(self, cause: Cause) -> None:
        if self._attempt:
            self._owner.request_log.moved(self._attempt.job, cause)
            self.suspend()

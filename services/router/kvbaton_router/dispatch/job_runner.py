"""Runs one job on the workers, in one attempt after another, until every choice has finished.

The router keeps each choice's committed tokens in a journal. Every attempt starts from the journal, so a first try and
a resume are the same call. Workers are exact, so a resumed answer equals one that was never interrupted.
"""

import logging
import math
import secrets
from collections.abc import Sequence
from copy import copy
from typing import Protocol

from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError, Unavailable
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH
from kvbaton.v1.job_pb2 import Choice, Job, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.dispatch.attempt import Attempt, SuspendedJob
from kvbaton_router.dispatch.blame import Suspicion, Trials
from kvbaton_router.dispatch.request_log import FailoverCause, RequestLog
from kvbaton_router.workers.cache_index import HashedPrompt
from kvbaton_router.workers.fleet import Fleet
from kvbaton_router.workers.holders import Holder
from kvbaton_router.workers.link import CtxLink, GenLink, Link
from kvbaton_router.workers.placement import Placement, place_by_time
from kvbaton_router.workers.routing import CHOICE_LOAD, PULLED_TOKEN_LOAD

log = logging.getLogger(__name__)


class JobOwner(Protocol):
    """The request that a job belongs to."""

    id: str
    request_log: RequestLog

    def on_accepted(self, job_runner: "JobRunner") -> None: ...

    def on_update(self, job_runner: "JobRunner", update: Update) -> None:
        """Each choice's updates come in order, and no token comes twice."""

    def on_suspended(self, job_runner: "JobRunner") -> None:
        """The attempt has ended early. Another may be launched."""

    def on_failed(self, error: RequestError) -> None: ...


class JobRunner:
    def __init__(self, owner: JobOwner, fleet: Fleet, trials: Trials, config: ClusterConfig, job: Job, n: int) -> None:
        self.job = job
        self._lineage = secrets.token_hex(16)
        self.prompt = HashedPrompt(job)
        self.journal = {index: Choice(index=index) for index in range(n)}  # the unfinished choices
        self.suspicion = Suspicion()
        self._owner = owner
        self._fleet = fleet
        self._trials = trials
        self._config = config
        self._attempt: Attempt | None = None
        self._cached_tokens: int | None = None  # as reported by the first prefill to finish
        self._cached_before: int | None = None  # the longest cached prefix when the first attempt began
        self._last_gen: GenLink | None = None  # it decoded the journal's tokens, so it may still have their KV
        self._left_behind: SuspendedJob | None = None

    def launch(self, fingerprint: Fingerprint, within_limit: Sequence[GenLink] = ()) -> None:
        """Begins an attempt. `within_limit` lists the gens that may prefill it under `max_local_prefill_length`."""
        if ban := self._fleet.culprits.find(self.job):
            if ban.seconds_left:
                self._refuse(ban.seconds_left)
                return
            self.suspicion.alone = True
        attempt = self._begin_attempt(fingerprint)
        job = attempt.job
        if self.suspicion.alone:
            self._owner.request_log.placed(job, "gen", Placement("trial"))
            self._reserve_gen(attempt)
            return
        if not (gens := self._fleet.open_gens(fingerprint)):
            self.suspend()
            return

        ctxs = [link for link in self._fleet.ctxs(fingerprint) if link.status.max_seq_len > attempt.length]
        placement = self._place(attempt, ctxs, gens, within_limit)
        self._owner.request_log.placed(job, "gen" if placement.gens else "ctx", placement)
        if placement.gens:
            attempt.gen = self._pick_gen(attempt, [link for link in gens if link in placement.gens])
        else:
            self._send_to_ctx(attempt, ctxs)
            # gen is not called yet if the answer is one token, which ctx makes, or if the prompt is scored, since ctx's
            # scores must arrive before gen's tokens.
            if not self._config.pulls_during_prefill or job.stop.max_tokens <= 1 or job.score_prompt:
                return
            if self.suspicion.lost_on:  # if the prompt crashes ctx, a waiting gen would prefill it and crash too
                return
        self._send_to_gen(attempt, list(attempt.choices))

    def stop(self) -> None:
        """Ends the job for good."""
        self._end_attempt()
        self._release_left_behind()
        self._trials.dismiss(self.suspicion)

    def leave_draining_gen(self) -> None:
        """Asks a draining gen to suspend the job, if it is decoding there and another gen could go on with it.

        The job stays if the gen's status has a `detail`: its sidecar is then failing, and cannot hand the KV over.
        """
        if (attempt := self._attempt) is None or attempt.gen is None or not attempt.gen.draining:
            return
        decoding = attempt.gen_updates and not attempt.needing_ctx
        stays = attempt.moving or attempt.alone or attempt.gen.status.detail or self._config.peer_reads == "never"
        if decoding and not stays and self._successors(attempt.gen):
            attempt.moving = True
            attempt.gen.suspend(attempt.job.id)

    def suspend(self) -> None:
        self._end_attempt()
        if self.journal:
            self._owner.on_suspended(self)

    def on_update(self, link: Link, update: Update) -> None:
        if (attempt := self._attempt) is None:
            return
        if update.reserved:
            attempt.alone = True
            self._send_to_gen(attempt, list(attempt.choices))
        elif update.suspended and attempt.gen:
            self._move(attempt, attempt.gen)
        elif update.evicted:
            self._fail_over("trial")
        elif (choice := self.journal.get(update.choice)) is None:
            return
        elif update.HasField("failure"):
            self._retry(attempt, link, RequestError.from_failure(update.failure))
        elif not update.tokens and not update.finish_reason:
            self._owner.on_accepted(self)
        elif update.finish_reason == FINISH_REASON_LENGTH and update.usage.completion_tokens < self.job.stop.max_tokens:
            self._fail_over(Unavailable(f"the answer has outgrown {link.id}"))  # to a larger gen, or to be refused
        else:
            self._advance(attempt, link, choice, update)
            attempt.gen_updates += link is attempt.gen
            self._clear_if_proven(attempt)
            self.leave_draining_gen()

    def on_lost(self, link: Link, planned: bool) -> None:
        if (attempt := self._attempt) is None:  # this loss has already failed the request, through another job
            return
        if link is self._last_gen:
            self._last_gen = None
        if planned:
            self._fail_over("drain")
            return
        if attempt.alone:
            ban = self._fleet.culprits.ban(self.job)
            request = self._owner.request_log.id
            log.error(
                "%s was lost with only request %s on it; repeats are refused for %d s", link.id, request, ban.seconds
            )
        self._retry(attempt, link, Unavailable(f"{link.id} was lost"))

    def _begin_attempt(self, fingerprint: Fingerprint) -> Attempt:
        job = copy(self.job)
        job.id, job.lineage, job.request = secrets.token_hex(16), self._lineage, self._owner.id
        self._owner.request_log.attempt_started(job)
        self._attempt = attempt = Attempt(job, {i: copy(choice) for i, choice in self.journal.items()}, fingerprint)
        attempt.holders = self._fleet.holders(self.prompt, fingerprint)
        job.retry = self._cached_before is not None
        if self._cached_before is None:
            self._cached_before = attempt.held
        job.cached_before = self._cached_before
        # The cache index covers only prompts, so add the gen that should still have the output's KV.
        if (gen := self._last_gen) and (gen.ready or gen.draining) and self._config.peer_reads != "never":
            others = (holder for holder in attempt.holders if holder.worker is not gen)
            attempt.holders = [Holder(gen, attempt.length - 1), *others]
        return attempt

    def _successors(self, gen: GenLink) -> list[GenLink]:
        """The other gens on which the answer could grow as long as on this one."""
        longest = min(len(self.job.prompt) + self.job.stop.max_tokens, gen.status.max_seq_len)
        return [link for link in self._fleet.open_gens(gen.status.fingerprint) if link.status.max_seq_len >= longest]

    def _move(self, old: Attempt, gen: GenLink) -> None:
        """Resumes the job from the KV that the draining `gen` has kept: on another gen, or on `gen` if none is left."""
        self._owner.request_log.failed_over(old.job, "drain")
        self._left_behind = SuspendedJob(gen, old.job.id)
        gen.redirect(old.job.id, self._left_behind)
        self._end_attempt(stays_on_gen=True)
        attempt = self._begin_attempt(old.fingerprint)
        self._owner.request_log.placed(attempt.job, "gen", Placement("drain"))
        attempt.gen = self._pick_gen(attempt, self._successors(gen) or [gen])
        self._send_to_gen(attempt, list(attempt.choices))

    def _release_left_behind(self) -> None:
        if self._left_behind:
            self._left_behind.release()
            self._left_behind = None

    def _end_attempt(self, stays_on_gen: bool = False) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.end_prefill()
            attempt.set_decode_load(0)
            # Cancel on gen first. Otherwise gen could see its lease on ctx's blocks end, and report a fault.
            attempt.release(attempt.gen, cancel=not stays_on_gen)
            attempt.release(attempt.ctx)
            self._owner.request_log.attempt_ended(attempt.job, attempt.ctx, attempt.gen)

    def _refuse(self, seconds: float) -> None:
        message = f"a worker was lost while it ran only this request, which is refused for {math.ceil(seconds)} s more"
        self._owner.on_failed(Unavailable(message))

    def _place(
        self, attempt: Attempt, ctxs: list[CtxLink], gens: list[GenLink], within_limit: Sequence[GenLink]
    ) -> Placement:
        if self.suspicion.tried:  # trials run on gen only, so even a cleared job may be one that crashes ctx
            return Placement("trial", [link for link in gens if link not in self.suspicion.lost_on] or gens)
        if local := [link for link in gens if link in within_limit]:
            return Placement("configured", local)
        if not ctxs:
            return Placement("no_ctx", gens)
        if not self._config.places_by_time:
            return Placement("configured")
        if self.job.always_split:
            return Placement("requested")
        chunked = self._config.generation_servers.enable_chunked_prefill
        return place_by_time(self.prompt, attempt.length, ctxs, self._with_room(gens), chunked)

    def _send_to_ctx(self, attempt: Attempt, ctxs: list[CtxLink]) -> None:
        ctx = attempt.ctx = self._fleet.ctx_policy.pick(ctxs, self.prompt)
        attempt.needing_ctx.update(attempt.choices)
        attempt.begin_prefill(ctx, self.prompt)
        attempt.expected[ctx] = ctx.cache.expect(self.prompt)
        ctx.prefill(self, attempt.job, list(attempt.choices.values()))

    def _reserve_gen(self, attempt: Attempt) -> None:
        """Asks a gen to reserve itself for this job's trial.

        It avoids a gen on which the job has failed, since that gen may be broken, and prefers one already reserved.
        """
        if gens := self._with_room(self._fleet.gens(attempt.fingerprint)):
            lost_on = self.suspicion.lost_on
            attempt.gen = min(gens, key=lambda link: (link in lost_on, not link.status.reserved, link.load))
            attempt.gen.reserve(self, attempt.job.id)
        else:
            self.suspend()

    def _clear_if_proven(self, attempt: Attempt) -> None:
        """Clears the job of suspicion once it has finished, or has run well past the point where it lost a worker."""
        if not (self.suspicion.lost_on or attempt.alone):
            return
        if not self.journal or attempt.gen_steps >= self.suspicion.steps_to_clear:
            self._trials.clear(self.suspicion)
            if attempt.alone:
                self._fleet.culprits.pardon(self.job)
                self._fail_over("trial")  # a new attempt ends the gen's reservation

    def _advance(self, attempt: Attempt, link: Link, choice: Choice, update: Update) -> None:
        self._owner.request_log.tokens_received(link, update)
        if self._cached_tokens is None:
            self._cached_tokens = update.usage.cached_tokens
        update.usage.cached_tokens = self._cached_tokens
        if update.prompt:
            attempt.job.score_prompt = False
        attempt.end_prefill()
        self._release_left_behind()
        if link is attempt.gen:
            self._last_gen = attempt.gen
        else:
            goes_on = not update.finish_reason and choice.index not in attempt.sent_to_gen
            if goes_on and not self._send_to_gen(attempt, [choice.index]):
                return  # the token is not passed on, so the request is still free to change its fingerprint
        if attempt.needing_ctx and (link is attempt.gen or update.finish_reason):
            attempt.needing_ctx.discard(choice.index)
            if not attempt.needing_ctx:
                attempt.release(attempt.ctx)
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
        self._update_gen_load(attempt)
        choices = [attempt.choices[index] for index in indices]
        attempt.gen.decode(self, job, choices, attempt.ctx.address if attempt.ctx else "")
        return True

    def _pick_gen(self, attempt: Attempt, gens: list[GenLink]) -> GenLink:
        gen = self._fleet.gen_policy.pick(self._with_room(gens), self.prompt, PULLED_TOKEN_LOAD if attempt.ctx else 1)
        if not attempt.ctx:
            attempt.begin_prefill(gen, self.prompt)
        attempt.expected[gen] = gen.cache.expect(self.prompt)
        return gen

    def _with_room(self, gens: list[GenLink]) -> list[GenLink]:
        """The gens that can hold the whole answer, or all of them if none can."""
        longest = len(self.job.prompt) + self.job.stop.max_tokens
        return [link for link in gens if link.status.max_seq_len >= longest] or gens

    def _update_gen_load(self, attempt: Attempt) -> None:
        attempt.set_decode_load(CHOICE_LOAD * len(self.journal.keys() & attempt.sent_to_gen))

    def _add_to_journal(self, attempt: Attempt, choice: Choice, update: Update) -> None:
        """Adds new tokens to the journal and passes them on. Drops repeats: both ctx and gen send the first token."""
        if repeated := len(choice.output) - update.offset:
            del update.tokens[:repeated]
            update.offset += repeated
            if not update.tokens:
                return
        if update.prompt:
            self.job.score_prompt = False
        for token in update.tokens[:]:  # a slice is a list, which iterates faster than a repeated field
            choice.output.append(token.id)
        choice.usage.CopyFrom(update.usage)
        if update.finish_reason:
            del self.journal[choice.index]
            self._update_gen_load(attempt)
        if not self.journal:
            self.stop()
        self._owner.on_update(self, update)

    def _retry(self, attempt: Attempt, link: Link, error: RequestError) -> None:
        """Starts another attempt, or fails the request if the error is final or the job was alone on its worker."""
        if error.status is not StatusCode.UNAVAILABLE or not self._config.max_retries:
            self._owner.on_failed(error)
        elif attempt.alone:
            self._owner.on_failed(
                Unavailable(f"{error.message} while it ran only this request, the last of max_retries")
            )
        else:
            self._trials.note_loss(self.suspicion, link, attempt.gen_steps)
            log.debug("moving a request: %s", error.message)
            self._fail_over(error)

    def _fail_over(self, cause: FailoverCause) -> None:
        if self._attempt:
            self._owner.request_log.failed_over(self._attempt.job, cause)
            self.suspend()

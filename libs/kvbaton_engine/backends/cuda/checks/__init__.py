"""The checks of a model's kernels that run on each GPU before it serves any answer.

The plain kernels define the bits. A faster variant is used only where it has given those bits on this device, so
workers that end up with different variants still agree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.cuda.attention import TritonAttention
from kvbaton_engine.backends.cuda.checks.attention import AttentionTrial
from kvbaton_engine.backends.cuda.checks.reference import Comparer
from kvbaton_engine.backends.cuda.checks.rig import Rig, Subject, invariance_fault
from kvbaton_engine.backends.cuda.checks.tuner import Tuner
from kvbaton_engine.backends.cuda.flashinfer_attention import FlashInferAttention
from kvbaton_engine.backends.cuda.launcher import Choices, Launcher, batch_sizes

Report = Callable[[Check], None]  # is told of each check as it is made

_PLAIN = Choices(plain_attention=True)


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    choices: Choices

    @property
    def failures(self) -> list[Check]:
        """The failed checks for which there is no fallback kernel."""
        return [check for check in self.checks if check.required and not check.passed]


def examine(subject: Subject, flashinfer: bool = False, report: Report = lambda _: None) -> Verdict:
    """Checks and tunes the kernels, on caches of its own. With `flashinfer`, FlashInfer must pass its check too."""
    checks: list[Check] = []

    def note(*found: Check) -> None:
        checks.extend(found)
        for check in found:
            report(check)

    rig = Rig(subject, comparer := Comparer(subject.chip, _PLAIN))
    rig.prefill()
    note(*comparer.checks())

    attention = list(_check_attention(rig, subject))
    note(*attention)
    if flashinfer:
        note(_check_flashinfer(rig, subject))
    if Verdict(checks, _PLAIN).failures:
        return Verdict(checks, _PLAIN)

    tuning = Rig(subject, tuner := Tuner(subject.chip, _PLAIN, subject.device))
    for rows in batch_sizes(subject.max_tokens):
        tuning.fill(rows)
    note(tuner.check())
    plain = replace(_PLAIN, flashinfer=flashinfer)
    choices = Choices(tuner.fastest(), not all(check.passed for check in attention), flashinfer)

    if all(spec.causal for spec in rig.attentions):  # or else a token sees its chunk's later tokens, by design
        name = "the same bits across batch, chunk and graph"
        problem = invariance_fault(subject, plain, choices)
        note(Check(f"{name}, with the fastest kernels", not problem, problem, required=False))
        if problem:
            choices, problem = plain, invariance_fault(subject, plain, plain)
            note(Check(f"{name}, with the plain kernels", not problem, problem))
    return Verdict(checks, choices)


def try_flashinfer(subject: Subject) -> Check:
    """Whether a worker that asked for FlashInfer would get it."""
    return replace(_check_flashinfer(Rig(subject, Launcher(subject.chip, _PLAIN)), subject), required=False)


def _check_attention(rig: Rig, subject: Subject) -> Iterator[Check]:
    plain, fast = (partial(TritonAttention, chip=subject.chip, plain=each) for each in (True, False))
    for spec in dict.fromkeys(replace(each, causal=True, shared=False, selected=False) for each in rig.attentions):
        trial = AttentionTrial(*subject.caches[spec.group], spec)
        problem = trial.fault(fast, like=plain)
        yield Check(f"{trial}, by segments in parallel", not problem, problem, required=False)
        if problem:
            problem = trial.fault(plain, like=plain)
            yield Check(f"{trial}, with one tile", not problem, problem)


def _check_flashinfer(rig: Rig, subject: Subject) -> Check:
    served = [spec for spec in rig.attentions if FlashInferAttention.serves(rig.batch, spec)]
    if not find_spec("flashinfer"):
        problem = "it is not installed"
    elif not served and subject.shard.stages == 1:  # another stage may have such layers
        problem = "it serves only full attention without sinks, over bf16 KV with heads of 64, 128 or 256"
    else:
        trials = (AttentionTrial(*subject.caches[spec.group], spec) for spec in served)
        problem = next(
            filter(None, (trial.fault(FlashInferAttention, like=FlashInferAttention) for trial in trials)), ""
        )
    return Check("FlashInfer's batch-invariant attention", not problem, problem)

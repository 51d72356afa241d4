"""A worker's end of `support.traps`. It is loaded as `sitecustomize`, from the folder that the traps are set in."""

import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

FOLDER = Path(__file__).parent
# Prompts that begin with these tokens end the gen worker that steps them, are refused by gen, and hang it.
DEADLY, UNWELCOME, ENDLESS = 50, 51, 52
BRITTLE = 53  # if a prompt begins with it, any pass of gen's that reads this token raises


def _spring(role, chunks):
    """Renaming the trap takes it, so only one worker does. Returns its new path, and what it says to do."""
    with suppress(FileNotFoundError):
        position, act = (FOLDER / role).read_text().split()
        if any(chunk.end >= int(position) for chunk in chunks):
            return (FOLDER / role).rename(FOLDER / f"{role}.{os.getpid()}"), act
    return None, None


def _broken_forward(forward, spans):
    if spans:
        raise RuntimeError("a fault of the engine")
    return forward(spans)


def _brittle_forward(forward, spans):
    if any(BRITTLE in span.tokens for span in spans):
        raise RuntimeError(f"a brittle token, in a pass of {len(spans)}")
    return forward(spans)


def _install(role):
    from kvbaton.errors import InvalidRequest
    from kvbaton_engine import runner
    from kvbaton_engine.worker import server

    real_run, real_check = runner.Runner.run, server._check

    def run(self, chunks):
        if role == "gen" and any(chunk.answer.tokens[0] == DEADLY for chunk in chunks):
            os._exit(70)
        while role == "gen" and any(chunk.answer.tokens[0] == ENDLESS for chunk in chunks):
            time.sleep(1)
        spans = [runner._span(chunk) for chunk in chunks]
        brittle = role == "gen" and any(chunk.answer.tokens[0] == BRITTLE for chunk in chunks)
        if brittle:
            self._model.forward = partial(_brittle_forward, self._model.forward)
        real_run(self, chunks)
        if brittle:
            del self._model.forward
        trap, act = _spring(role, chunks)
        if act == "raise":
            raise RuntimeError("a fault of the engine")
        if act == "break":
            self._model.forward = partial(_broken_forward, self._model.forward)
            return
        while trap and trap.exists():
            if act == "hold":  # kernels go on finishing, as in any long step
                self._model.forward(spans)
            time.sleep(0.05)

    def check(job, *rest):
        if role == "gen" and job.prompt[0] == UNWELCOME:
            raise InvalidRequest("gen will not have it")
        real_check(job, *rest)

    runner.Runner.run, server._check = run, check


def _install_in_rank(name):
    """A rank other than 0 notes each pass that it begins, and stays busy in it for as long as it is told to."""
    from kvbaton_engine.backends.native.model import NativeModel

    real_run = NativeModel.run

    def run(self, spans):
        with (FOLDER / f"passes-of-{name}").open("a") as passes:
            print([span.start for span in spans], file=passes)
        while (FOLDER / f"slow-{name}").exists():
            self._segments[0].run([(span.tokens, span.start, span.blocks, span.logit_rows) for span in spans])
            time.sleep(0.05)
        real_run(self, spans)

    NativeModel.run = run


if __name__ == "sitecustomize":
    for name in ("ctx", "gen"):
        if f"kvbaton_{name}" in sys.orig_argv[:4]:  # which `kvbaton ctx` and `kvbaton gen` become
            _install(name)
    if "kvbaton_engine.ranks" in sys.orig_argv[:4]:
        _install_in_rank(sys.orig_argv[4])

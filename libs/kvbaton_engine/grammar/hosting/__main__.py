"""The three kinds of grammar process. The root's socket to the worker is its standard input."""

import gc
import os
import resource
import signal
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection

import psutil

from kvbaton.errors import RequestError
from kvbaton_engine.grammar.compiler import GrammarCompiler
from kvbaton_engine.grammar.hosting.fork_server import serve_forks
from kvbaton_engine.grammar.hosting.messages import Budget, Compiled, MaskRequest, Masks, Setup
from kvbaton_engine.grammar.matcher import CompiledGrammar, Mask, Matcher, has

_STACK_BYTES = 100 << 20  # the engines recurse along a chain of subschemas, and would overflow the usual 8 MB


def serve_root(worker: Connection) -> None:
    setup: Setup = worker.recv()
    compiler = GrammarCompiler(setup.backend, setup.vocabulary)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + setup.budget.memory_bytes)
    gc.freeze()  # or a collection in a fork would write to, and so copy, every page that it shares
    worker.send(os.getpid())
    serve_forks(worker, partial(serve_grammar, compiler, setup))


def serve_grammar(compiler: GrammarCompiler, setup: Setup, worker: Connection) -> None:
    grammar, before = worker.recv(), psutil.Process().memory_info().vms
    try:
        with _cpu_budget(setup.budget.compile_cpu_s):
            compiled = compiler.compile(grammar)
            first_mask = compiled.matcher().allowed()
    except RequestError as error:
        worker.send(error.to_failure())
        return
    worker.send(Compiled(first_mask, psutil.Process().memory_info().vms - before))
    serve_forks(worker, partial(serve_job, compiled, setup))


def serve_job(compiled: CompiledGrammar, setup: Setup, worker: Connection) -> None:
    matchers: dict[int, Matcher] = defaultdict(compiled.matcher)
    while True:
        request: MaskRequest = worker.recv()
        masks: Masks = []
        try:
            for mask in _follow(matchers[request.choice], request, setup.vocabulary.eos_ids, setup.budget):
                masks.append(mask)
        except RequestError as error:
            masks.append(error.to_failure())
        worker.send(masks)


def _follow(matcher: Matcher, request: MaskRequest, eos_ids: tuple[int, ...], budget: Budget) -> Iterator[Mask]:
    for token in request.committed:
        with _cpu_budget(budget.mask_cpu_s):
            matcher.advance(token)
    with _cpu_budget(budget.mask_cpu_s):
        mask = matcher.allowed()
    yield mask
    for ahead, draft in enumerate(request.drafts):
        if draft in eos_ids or not has(mask, draft):
            return
        with _cpu_budget(budget.mask_cpu_s):
            matcher = matcher if ahead else matcher.fork()  # the choice's matcher never sees drafts
            matcher.advance(draft)
            mask = matcher.allowed()
        yield mask


@contextmanager
def _cpu_budget(seconds: float) -> Iterator[None]:
    """Limits the CPU time of a block.

    Past the limit, the kernel ends this process with SIGPROF, even in native code.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _limit(kind: int, soft: int) -> None:
    with suppress(ValueError):  # the hard limit is lower still
        resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve_root(Connection(0))
    os.killpg(os.getpid(), signal.SIGKILL)  # the worker has gone, so all its grammar processes go

"""Grammar work runs in real child processes, which end when they are over budget or no longer wanted."""

import asyncio

import psutil
import pytest
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.compiler import GrammarCompiler
from kvbaton_engine.grammar.hosting import Budget, Constraint, GrammarCache, cache
from support.cluster import is_alive, wait_until
from support.toy import EOS, VOCABULARY

A, B, C = 1, 2, 3
SMALL = Grammar(regex="a+bc?")
LARGE = Grammar(
    choices=Grammar.Choices(texts=[f"{i * 7919:o}".translate(dict(enumerate("abcdefgh", 48))) for i in range(20_000)])
)


class Host:
    def __init__(self, budget):
        self.grammars = GrammarCache("llguidance", VOCABULARY, budget)
        self.open = self.grammars.open

    @property
    def root(self):
        return psutil.Process(self.grammars._root._pid)

    async def descendants(self, count):
        """Waits until the root has that many."""
        async with asyncio.timeout(30):
            while len(found := self.root.children(recursive=True)) != count:
                await asyncio.sleep(0.001)
        return found


@pytest.fixture
async def host(request):
    host = Host(getattr(request, "param", None))
    yield host
    family = [host.root, *host.root.children(recursive=True)]
    host.grammars.close()
    async with asyncio.timeout(30):
        while any(map(is_alive, family)):
            await asyncio.sleep(0.01)


async def masks(constraint, tokens, drafts=()):
    return await asyncio.wrap_future(constraint.masks(tokens, drafts))


async def test_masks_follow_committed_tokens_and_drafts_leave_no_trace(host):
    def expected(tokens):
        matcher = GrammarCompiler("llguidance", VOCABULARY).compile(SMALL).matcher()
        for token in tokens:
            matcher.advance(token)
        return matcher.allowed().tolist()

    guide = await host.open(SMALL)
    first, second = Constraint(guide, 0, 0), Constraint(guide, 1, 0)
    for constraint, tokens, drafts, allowed_drafts in [
        (first, [], [], 0),
        (first, [A], [A, B, EOS, A], 2),
        (second, [A, B], [C], 1),
        (first, [A], [B], 1),
        (first, [A, A], [C, A], 0),
    ]:
        found = [mask.tolist() for mask in await masks(constraint, tokens, drafts)]
        assert found == [expected(tokens + drafts[:ahead]) for ahead in range(1 + allowed_drafts)]


async def test_a_compilation_ends_when_the_last_who_waits_for_it_leaves(host):
    (await host.open(SMALL)).close()
    kept = await host.descendants(1)
    waiters = [asyncio.create_task(host.open(LARGE)) for _ in range(2)]
    (compiling,) = set(await host.descendants(2)) - set(kept)
    compiling.suspend()  # so it is as slow as any
    waiters[0].cancel()
    (await host.open(SMALL)).close()
    assert is_alive(compiling)
    waiters[1].cancel()
    assert await host.descendants(1) == kept


async def test_a_mask_in_the_making_ends_with_its_job_and_holds_up_no_other(host):
    slow, quick = await host.open(SMALL), await host.open(SMALL)
    constraint = Constraint(slow, 0, 0)
    await masks(constraint, [A])
    (process,) = host.root.children()[0].children()
    process.suspend()
    late = constraint.masks([A, A], ())
    await masks(Constraint(quick, 0, 0), [A])
    assert not late.done()
    slow.close()
    assert process not in await host.descendants(2)


@pytest.mark.parametrize(
    ("host", "cause"),
    [(Budget(compile_cpu_s=0.03), "CPU time"), (Budget(memory_bytes=4 << 20), "memory")],
    indirect=["host"],
)
async def test_a_grammar_past_its_budget_is_refused_and_the_next_is_served(host, cause):
    with pytest.raises(RequestError, match=f"too much {cause}") as refusal:
        await host.open(LARGE)
    assert refusal.value.status is StatusCode.INVALID_ARGUMENT
    await masks(Constraint(await host.open(SMALL), 0, 0), [A])


async def test_a_process_that_is_killed_makes_its_request_move_and_is_replaced(host):
    for depth in (2, 1, 0):  # a job's, a grammar's, the root
        guide = await host.open(SMALL)
        constraint = Constraint(guide, 0, 0)
        (mask,) = await masks(constraint, [A])
        assert mask.any()
        family = [host.root, *await host.descendants(2)]
        for process in reversed(family[depth:]):
            process.kill()
        for tokens in ([A, A], [A, A, A]):
            (failure,) = await masks(constraint, tokens)
            assert failure.status == StatusCode.UNAVAILABLE.value[0]
        guide.close()
        await asyncio.sleep(0.1)
    await host.open(SMALL)


async def test_an_idle_process_that_is_killed_gives_its_descriptor_back(host):
    def sockets():
        return {connection.fd for connection in psutil.Process().net_connections("unix")}

    before = sockets()
    (await host.open(SMALL)).close()
    assert sockets() - before
    for process in [*await host.descendants(1), host.root]:
        process.kill()
    await asyncio.to_thread(wait_until, lambda: not sockets() - before)
    await host.open(SMALL)


async def test_idle_grammars_are_kept_within_a_size_and_the_least_recently_used_goes(host, monkeypatch):
    monkeypatch.setattr(cache, "IDLE_BYTES", 1 << 30)
    monkeypatch.setattr(cache, "_PROCESS_BYTES", 400 << 20)
    seen = []
    for regex, count in (("a", 1), ("b", 2), ("a", 2), ("c", 2)):
        (await host.open(Grammar(regex=regex))).close()
        seen.append(set(await host.descendants(count)))
    (a,), (b,) = seen[0], seen[1] - seen[0]
    assert seen[2] == {a, b} and a in seen[3] and b not in seen[3]

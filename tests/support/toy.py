"""A model for testing logic: instant, with a tiny vocabulary, and wrong as soon as any KV is.

A token's "KV" is a hash of all the KV that it may attend to, read through each cache group's block table. So a block
that is stale, freed too soon, shared by mistake or copied short changes every later token.

`windows` has an entry for each of the model's layers, which is a cache group of its own: None for full attention, a
number for a sliding window, LATENT or STATE. A state is a hash of the one before it, so it counts each token once.
"""

import zlib
from itertools import count
from mmap import mmap
from types import SimpleNamespace

import numpy as np

from kvbaton.model.architecture import CacheGroup, LatentGroup, StateGroup
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules, Token
from kvbaton_engine.backends.host_logits import HostLogits
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.groups import drafter_groups, target_groups
from kvbaton_engine.kv_cache.layout import lay_out, pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob

EOS = 0
VOCABULARY = Vocabulary(None, (b"", *(bytes([c]) for c in b"abcdefghijklmno")), frozenset({EOS}), (EOS,), "toy")
LATENT, STATE = "latent", "state"
DENSE, HYBRID = (None,), (None, STATE)
_numbers = count()


def toy_groups(windows=DENSE, draft=False):
    """A draft model has pages even for a STATE layer, and reads the last token's."""

    def declare(layer, window):
        if window == STATE:
            return StateGroup((layer,), key_dim=1, value_dim=1, values_per_key=1, taps=1)
        return LatentGroup((layer,), value_dim=1) if window == LATENT else CacheGroup((layer,), window)

    def model(windows):
        return SimpleNamespace(layers=len(windows), cache_groups=[declare(*each) for each in enumerate(windows)])

    return target_groups(model(windows)) + drafter_groups(model(DENSE * len(windows))) * draft


def toy_manager(blocks, tokens_per_block, lookahead=0, windows=DENSE, draft=False, rows_in_flight=2):
    """With as many blocks in every group."""
    groups = toy_groups(windows, draft)
    return BlockManager(groups, [blocks] * len(groups), Demand(tokens_per_block, rows_in_flight), lookahead)


def toy_pool(manager):
    layout = lay_out(manager.groups, [allocator.size for allocator in manager.allocators], manager.tokens_per_block)
    memory = mmap(-1, pool_bytes(layout))
    return KvPool(layout, memory), memory


def toy_job(prompt, max_tokens, name=None, seed=0, eos=True, **fields):
    sampling = Sampling(seed=seed, temperature=1, top_p=1, repetition_penalty=1)
    stop = StopRules(max_tokens=max_tokens, token_ids=[EOS] * eos)
    return Job(id=name or f"toy-{next(_numbers)}", prompt=prompt, sampling=sampling, stop=stop, **fields)


def toy_answer(job, index=0, guide=None):
    return Answer(PreparedJob(job, VOCABULARY, guide), Choice(index=index))


def _first_seen(position, window):
    window = {LATENT: None, STATE: 2}.get(window, window)
    return max(0, position - window + 1) if window else 0


def _compute(token, caches, windows):
    """Appends the token's KV to each layer's list, and returns its state."""
    seen = [
        kv for cache, window in zip(caches, windows, strict=True) for kv in cache[_first_seen(len(cache), window) :]
    ]
    state = zlib.crc32(np.array([*seen, token], np.uint16).tobytes()) & 0xFFFF
    for layer, cache in enumerate(caches):
        cache.append(state ^ layer)
    return state


def _pick(state, seed, choice):
    return zlib.crc32(f"{state} {seed} {choice}".encode()) % len(VOCABULARY)


def reference(job, choice=0, windows=DENSE):
    """The output, computed with no blocks or batches."""
    caches, output = [[] for _ in windows], []
    for token in job.prompt:
        state = _compute(token, caches, windows)
    while len(output) < job.stop.max_tokens and not (output and output[-1] in job.stop.token_ids):
        output.append(_pick(state, job.sampling.seed, choice))
        state = _compute(output[-1], caches, windows)
    return output


class ToyLogits(HostLogits):
    def __init__(self, states, errs):
        self._states, self._errs = states, errs

    def sample(self, draws):
        picks = [_pick(self._states[draw.row], draw.sampling.seed, draw.choice) for draw in draws]
        return [pick ^ (self._errs and pick % 3 == 0) for pick in picks]

    def distribution(self, draw):
        raise NotImplementedError

    def score(self, rows, tokens, top):
        return [Token(id=token, logprob=-self._states[row]) for row, token in zip(rows, tokens, strict=True)]

    def rank(self, row, token):
        return 1


class ToyModel:
    """With `errs`, a draft model: it agrees with the target about two times in three."""

    digest = "toy"

    def __init__(self, regions, windows=DENSE, errs=False):
        self._regions = [region[:, 0, :, 0, :, 0] for region in regions]  # each as [block, K or V, token]
        self._windows, self._errs = windows, errs

    def forward(self, spans):
        states = []
        for region, *tables in zip(self._regions, *(span.blocks for span in spans), strict=True):
            if region.dtype == np.float32:
                written = [block for table in tables for block in table[1:] if block >= 0]
                read = {table[0] for table, span in zip(tables, spans, strict=True) if span.start}
                assert len({*written} - read) == len(written), "a state is written over one that is in use"
        for span in spans:
            layers = list(zip(self._regions, span.blocks, self._windows, strict=True))
            caches = [_read(*layer, span.start) for layer in layers]
            computed = [_compute(token, caches, self._windows) for token in span.tokens]
            for (region, blocks, _), cache in zip(layers, caches, strict=True):
                _write(region, blocks, cache, span.start)
            states += computed[len(computed) - span.logit_rows :]
        return ToyLogits(states, self._errs)


def _write(region, blocks, cache, start):
    if region.dtype == np.float32:
        for block, state in zip(blocks[1:], cache[start:], strict=True):
            if block >= 0:
                region[block] = state
        return
    for position in range(start, len(cache)):
        block, slot = divmod(position, region.shape[2])
        assert blocks[block] >= 0, "a token has no block to be written to"
        region[blocks[block], :, slot] = cache[position]


def _read(region, blocks, window, end):
    """A layer's KV up to `end`, with None for what lies before the window's first block."""
    if region.dtype == np.float32:
        assert not end or blocks[0] >= 0, "there is no state to start from"
        return [None] * (end - 1) + [int(region[blocks[0], 0, 0])] if end else []
    size = region.shape[2]
    first = _first_seen(end, window) // size
    needed = blocks[first : -(-end // size)]
    assert min(needed, default=0) >= 0, "a freed block is read"
    return ([None] * (first * size) + region[needed, 0].ravel().tolist())[:end]

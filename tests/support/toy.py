"""A model for testing logic: instant, with a tiny vocabulary, and wrong as soon as any KV is.

A token's "KV" is a hash of all the KV before it, read through the block table. So a block that is stale, shared
by mistake or copied short changes every later token.
"""

import zlib
from itertools import count
from mmap import mmap

import numpy as np

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules, Token
from kvbaton_engine.kv_cache.layout import DRAFT, TARGET, RegionShape, lay_out, pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob

EOS = 0
VOCABULARY = Vocabulary(None, (b"", *(bytes([c]) for c in b"abcdefghijklmno")), frozenset({EOS}), (EOS,), "toy")
_numbers = count()


def toy_pool(blocks, tokens_per_block, draft=False):
    areas = [[RegionShape(name, layers=1, kv_heads=1, head_dim=1)] for name in (TARGET, DRAFT)[: 1 + draft]]
    layout = lay_out(areas, blocks, tokens_per_block)
    memory = mmap(-1, pool_bytes(layout))
    return KvPool(layout, memory), memory


def toy_job(prompt, max_tokens, name=None, seed=0, eos=True, **fields):
    sampling = Sampling(seed=seed, temperature=1, top_p=1, repetition_penalty=1)
    stop = StopRules(max_tokens=max_tokens, token_ids=[EOS] * eos)
    return Job(id=name or f"toy-{next(_numbers)}", prompt=prompt, sampling=sampling, stop=stop, **fields)


def toy_answer(job, index=0, guide=None):
    return Answer(PreparedJob(job, VOCABULARY, guide), Choice(index=index))


def _kv(history, token):
    return zlib.crc32(np.array([*history, token], np.uint16).tobytes()) & 0xFFFF


def _pick(state, seed, choice):
    return zlib.crc32(f"{state} {seed} {choice}".encode()) % len(VOCABULARY)


def reference(job, choice=0):
    """The output, computed with no blocks, batches or caches."""
    history, output = [], []
    for token in job.prompt:
        history.append(_kv(history, token))
    while len(output) < job.stop.max_tokens and not (output and output[-1] in job.stop.token_ids):
        output.append(_pick(history[-1], job.sampling.seed, choice))
        history.append(_kv(history, output[-1]))
    return output


class ToyLogits:
    def __init__(self, states, errs):
        self._states, self._errs = states, errs

    def sample(self, draws):
        picks = [_pick(self._states[draw.row], draw.sampling.seed, draw.choice) for draw in draws]
        return [pick ^ (self._errs and pick % 3 == 0) for pick in picks]

    def score(self, rows, tokens, top):
        return [Token(id=token, logprob=-self._states[row]) for row, token in zip(rows, tokens, strict=True)]


class ToyModel:
    """With `errs`, a draft model: it agrees with the target about two times in three."""

    digest = "toy"

    def __init__(self, kv, errs=False):
        self._kv, self._errs = kv[:, 0, :, 0, :, 0], errs  # [block, K or V, token]

    def forward(self, spans):
        size, states = self._kv.shape[2], []
        for span in spans:
            history = self._kv[list(span.blocks[0]), 0].ravel()[: span.start].tolist()
            for position, token in enumerate(span.tokens, span.start):
                history.append(_kv(history, token))
                self._kv[span.blocks[0][position // size], :, position % size] = history[-1]
            states += history[len(history) - span.logit_rows :]
        return ToyLogits(states, self._errs)

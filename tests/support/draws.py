"""Rows of logits, and the settings that every backend's sampler is tried with."""

import math

import numpy as np

from support.native import noise

VOCAB = 1003
ROW = noise("row", VOCAB, scale=2.5)
TIED = np.round(ROW)
SEEN = {int(token): i % 4 for i, token in enumerate(np.argsort(-ROW)[np.r_[0:12, -6:0]])}


def bitmask(allowed):
    return np.packbits(np.isin(np.arange(1024), allowed), bitorder="little").view(np.int32)


SETTINGS = {
    "plain": {},
    "greedy": {"temperature": 0},
    "cold": {"temperature": 0.4},
    "hot": {"temperature": 3},
    "top_k": {"top_k": 20},
    "top_k of 1": {"top_k": 1},
    "large top_k": {"top_k": 700},
    "top_k past the vocabulary": {"top_k": 2**32 - 1},
    "top_p": {"top_p": 0.8},
    "tiny top_p": {"top_p": 1e-300},
    "top_p when flat": {"top_p": 0.95, "temperature": 50},
    "min_p": {"min_p": 0.05},
    "min_p of 1": {"min_p": 1},
    "repetition": {"repetition_penalty": 1.7, "seen": SEEN},
    "presence": {"presence_penalty": 1.5, "seen": SEEN},
    "frequency": {"frequency_penalty": -0.6, "seen": SEEN},
    "bias": {"logit_bias": {3: 9.0, VOCAB - 1: 8.0, int(ROW.argmax()): -20.0}},
    "banned": {"banned": list(SEEN)},
    "greedy under a mask": {"temperature": 0, "allowed": bitmask([31, 32, 63, VOCAB - 1, VOCAB + 5])},
    "top_k past a mask": {"top_k": 9, "top_p": 0.999, "allowed": bitmask([0, 31, VOCAB - 1])},
    "everything": {
        "temperature": 1.3,
        "top_k": 60,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "seen": SEEN,
        "logit_bias": dict.fromkeys(SEEN, 1.5),
        "banned": [int(ROW.argmax())],
        "allowed": bitmask([i for i in range(VOCAB) if i % 3]),
    },
}
EXTREME = [
    {"temperature": math.inf},
    {"temperature": 1e300, "logit_bias": {1: 1e308, 2: -1e308}, "top_p": 0.5},
    {"repetition_penalty": math.inf, "frequency_penalty": -math.inf, "presence_penalty": math.inf},
    {"repetition_penalty": 5e-324, "frequency_penalty": 1e308, "logit_bias": dict.fromkeys(SEEN, -math.inf)},
    {"logit_bias": {1: math.inf, 2: math.inf}, "top_k": 5, "min_p": 0.5},
    {"logit_bias": dict.fromkeys(range(VOCAB), -1e300)},
]
BAD_DRAWS = [
    ({"row": 1}, "row 1"),
    ({"row": -1}, "row -1"),
    ({"banned": [VOCAB]}, "banned token id"),
    ({"seen": {-1: 1}}, "seen token id"),
    ({"logit_bias": {VOCAB: 1.0}}, "logit_bias token id"),
    ({"logit_bias": {1: math.nan}}, "NaN"),
    ({"temperature": math.nan}, "temperature"),
    ({"top_p": 0}, "top_p"),
    ({"min_p": 2}, "min_p"),
    ({"repetition_penalty": 0, "seen": SEEN}, "repetition_penalty"),
]

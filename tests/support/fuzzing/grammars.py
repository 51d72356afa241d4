"""The readers of grammars. One that is accepted can always be continued, and allows only valid answers."""

import json
import random
import re
import warnings
from contextlib import suppress
from functools import cache

import numpy as np
from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry

from kvbaton.errors import InvalidRequest
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.compiler import GrammarCompiler
from support.fuzzing.target import target

END = 256
CLOSING = list(b'"]},')


@cache
def compiler():
    """For a vocabulary of single bytes."""
    spellings = (*(bytes([byte]) for byte in range(END)), b"<end>")
    return GrammarCompiler("llguidance", Vocabulary(None, spellings, frozenset({END}), (END,), ""))


def answers(longest, **grammar):
    """A few that are written at random through the masks. There are none if the grammar is refused."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's own, about a regex's syntax
            compiled = compiler().compile(Grammar(**grammar))
    except InvalidRequest:
        return
    rng = random.Random(str(grammar))
    for _ in range(3):
        matcher, text = compiled.matcher(), bytearray()
        while len(text) <= longest:
            allowed = np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")).tolist()
            liked = [token for token in (END, *CLOSING) if token in allowed and rng.random() < 0.3]
            if (token := rng.choice(liked or allowed)) == END:
                yield text.decode()
                break
            matcher.advance(token)
            text.append(token)


@target(
    r"^(?i:a|b-)[^\d\s]{1,2}\w?$", r"(?P<x>[a-c\]]+?\.)*\Dé|\x41.", words=["(?s)", r"\b", r"\Z", "(?<x>", "{0}", r"\W"]
)
def regex(data):
    source = data.decode(errors="replace")
    for text in answers(14, regex=source):  # short, since `re` may backtrack
        with suppress(re.error), warnings.catch_warnings(action="ignore"):  # we also read JavaScript's named groups
            assert re.fullmatch(source, text), text


@target(
    'root ::= term (" "? [-+] term)*  # a sum\nterm ::= [0-9]{1,3} | "(" root ")"\n  | [^a-z\\n] .',
    'root ::= a-b | ""\na-b ::= "\\u00e9\\"" root "x"+ | root [b]{2,}',
    words=["\\x", "\\U0001F642", "{0}", "start"],
)
def ebnf(data):
    for text in answers(40, ebnf=data.decode(errors="replace")):
        assert text.encode().decode() == text


@target(
    {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/n"}, "b": {"enum": ["x", 1, None]}, "c": {"const": {"d": [1]}}},
        "required": ["a"],
        "additionalProperties": {"type": "boolean"},
        "minProperties": 2,
        "$defs": {"n": {"type": "integer", "minimum": -3, "exclusiveMaximum": 20, "multipleOf": 2}},
    },
    {
        "type": "array",
        "prefixItems": [{"type": ["null", "number"], "maximum": 1.5}],
        "items": {"$ref": "#"},
        "maxItems": 3,
    },
    {"allOf": [{"type": "string", "minLength": 1, "pattern": "^a+b?"}, {"maxLength": 4}], "enum": ["ab", "b", "aaaaa"]},
    {"oneOf": [{"type": "string", "format": "date"}, {"anyOf": [{"minItems": 1, "type": "array"}, {"type": "null"}]}]},
    {
        "type": "object",
        "patternProperties": {"^x": {"type": "null"}},
        "maxProperties": 1,
        "additionalProperties": False,
    },
)
def json_schema(data):
    source = data.decode(errors="replace")
    for text in answers(60, json_schema=source):
        value, schema = json.loads(text), json.loads(source)
        with suppress(SchemaError), warnings.catch_warnings(action="ignore"):  # we also read older drafts
            Draft202012Validator.check_schema(schema)
            Draft202012Validator(schema, registry=Registry()).validate(value)  # with no registry, it would fetch

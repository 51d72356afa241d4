"""Turns a request's grammar into one that a matcher can follow, or refuses it with the reason."""

import importlib
import importlib.metadata
from typing import Literal, Protocol

from kvbaton.errors import InvalidRequest
from kvbaton.setup_error import SetupError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.expressions import NO_CHAR, GrammarError, Rules, Text, either, escaped
from kvbaton_engine.grammar.gbnf import parse_gbnf
from kvbaton_engine.grammar.matcher import Automaton, CompiledGrammar, Marker, Matcher, Tokens
from kvbaton_engine.grammar.regex import parse_regex
from kvbaton_engine.grammar.rules import RuleSet, finishable
from kvbaton_engine.grammar.schema.plain import Schema, plain_schema

BackendName = Literal["llguidance", "xgrammar"]

MAX_GRAMMAR_BYTES = 1 << 20
_MAX_MARKER_BYTES = 64
_KINDS = {"json_schema": "JSON schema", "regex": "regex", "ebnf": "EBNF grammar", "choices": "list of choices"}


class Backend(Protocol):
    """One library, with its tables for one vocabulary."""

    def rules(self, rules: RuleSet) -> Automaton: ...

    def json_schema(self, schema: Schema, *, leading_space: bool) -> Automaton: ...


def fingerprint(name: BackendName) -> str:
    """Equal for two workers only if they compute the same masks. Does not import the backend."""
    try:
        # llguidance also serves what xgrammar cannot.
        return ", ".join(f"{used} {importlib.metadata.version(used)}" for used in sorted({name, "llguidance"}))
    except importlib.metadata.PackageNotFoundError:
        raise SetupError(f"guided_decoding_backend is {name}: pip install 'kvbaton[{name}]'") from None


class GrammarCompiler:
    """Synchronous, and starts no threads, so it also works in a forked child."""

    def __init__(self, name: BackendName, vocabulary: Vocabulary) -> None:
        self._tokens = Tokens(vocabulary)
        # Only the chosen backend is imported, since xgrammar brings torch and transformers.
        module = importlib.import_module(f"kvbaton_engine.grammar.{name}_compiler")
        self._backend: Backend = module.Compiler(self._tokens)

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Raises InvalidRequest, with the reason, for a grammar that cannot be enforced."""
        if (size := grammar.ByteSize()) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"the grammar has {size} bytes, over the limit of {MAX_GRAMMAR_BYTES}")
        if (kind := grammar.WhichOneof("kind")) is None:
            raise InvalidRequest("the grammar is empty: it needs a JSON schema, a regex, EBNF or choices")
        if len(grammar.start_after.encode()) > _MAX_MARKER_BYTES:
            raise InvalidRequest(f"the grammar's start_after is longer than {_MAX_MARKER_BYTES} bytes")
        tokens, backend = self._tokens, self._backend
        if not tokens.eos.any():
            raise InvalidRequest("this model has no end-of-sequence token, so it cannot end a constrained answer")
        try:
            if kind == "json_schema":
                start = backend.json_schema(plain_schema(grammar.json_schema), leading_space=bool(grammar.start_after))
            else:
                start = backend.rules(finishable(_rules(grammar)))
        except GrammarError as error:
            raise InvalidRequest(f"cannot enforce the {_KINDS[kind]}: {error}") from None
        except RecursionError:
            raise InvalidRequest(f"cannot enforce the {_KINDS[kind]}: it is nested too deeply") from None
        Matcher(tokens, start.fork(), None).allowed()  # some grammars fail only at their first step
        return CompiledGrammar(tokens, start, Marker(grammar.start_after, tokens) if grammar.start_after else None)


def _rules(grammar: Grammar) -> Rules:
    if grammar.HasField("ebnf"):
        return parse_gbnf(grammar.ebnf)
    if grammar.HasField("regex"):
        return {"root": parse_regex(grammar.regex)}
    return {"root": either(*(Text(escaped(text)) for text in dict.fromkeys(grammar.choices.texts))) or NO_CHAR}

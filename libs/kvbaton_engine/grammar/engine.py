"""Compiles grammars off the event loop, each once."""

import asyncio
import hashlib
import importlib
import importlib.metadata
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, Protocol

from kvbaton.errors import InvalidRequest
from kvbaton.setup_error import SetupError
from kvbaton.v1.common_pb2 import Grammar
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.grammar.expressions import Either, GrammarError, Rules, literal, pruned
from kvbaton_engine.grammar.gbnf import parse_gbnf
from kvbaton_engine.grammar.matcher import Automaton, CompiledGrammar, Marker, Matcher, Tokens
from kvbaton_engine.grammar.regex import parse_regex

MAX_GRAMMAR_BYTES = 1 << 20
_MAX_MARKER_BYTES = 64
_CACHED_GRAMMARS = 128
_THREADS = 32  # not for speed: so that a quick grammar never queues behind slow ones
# The engines recurse along a chain of subschemas, and would overflow a usual stack. Untouched pages cost nothing.
_STACK_BYTES = 128 << 20
_KINDS = {"json_schema": "JSON schema", "regex": "regex", "ebnf": "EBNF grammar", "choices": "list of choices"}


class Compiler(Protocol):
    """One engine, with its tables for one vocabulary. It releases the GIL as it compiles."""

    def rules(self, rules: Rules) -> Automaton: ...

    def json_schema(self, text: str, *, leading_space: bool) -> Automaton: ...


class GrammarEngine:
    def __init__(self, name: Literal["llguidance", "xgrammar"], vocabulary: Vocabulary) -> None:
        try:
            self.fingerprint = f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            raise SetupError(f"guided_decoding_backend is {name}: pip install 'kvbaton[{name}]'") from None
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._cache: OrderedDict[bytes, asyncio.Future[CompiledGrammar]] = OrderedDict()
        # The tables are built now, as that holds the GIL, and a worker that is serving would look frozen.
        self._tokens = Tokens(vocabulary)
        # Only the chosen engine is imported, since xgrammar brings torch and transformers.
        module = importlib.import_module(f"kvbaton_engine.grammar.{name}_compiler")
        self._compiler: Compiler = module.Compiler(self._tokens)

    async def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Raises InvalidRequest, with the reason, for a grammar that cannot be enforced."""
        message = grammar.SerializeToString(deterministic=True)
        if len(message) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"the grammar has {len(message)} bytes, over the limit of {MAX_GRAMMAR_BYTES}")
        key = hashlib.sha256(message).digest()
        if (compiling := self._cache.get(key)) is None:
            compiling = self._start(Grammar.FromString(message))
            compiling.add_done_callback(partial(self._settle, key))
            self._cache[key] = compiling
        self._cache.move_to_end(key)
        return await asyncio.shield(compiling)

    def _start(self, grammar: Grammar) -> "asyncio.Future[CompiledGrammar]":
        usual = threading.stack_size(_STACK_BYTES)  # for the thread that `submit` may start
        try:
            return asyncio.wrap_future(self._threads.submit(self._compile, grammar))
        finally:
            threading.stack_size(usual)

    def _settle(self, key: bytes, compiling: "asyncio.Future[CompiledGrammar]") -> None:
        if compiling.exception() is not None:
            self._cache.pop(key, None)
        finished = [key for key, entry in self._cache.items() if entry.done()]
        for oldest in finished[:-_CACHED_GRAMMARS]:
            del self._cache[oldest]

    def _compile(self, grammar: Grammar) -> CompiledGrammar:
        if (kind := grammar.WhichOneof("kind")) is None:
            raise InvalidRequest("the grammar is empty: it needs a JSON schema, a regex, EBNF or choices")
        if len(grammar.start_after.encode()) > _MAX_MARKER_BYTES:
            raise InvalidRequest(f"the grammar's start_after is longer than {_MAX_MARKER_BYTES} bytes")
        tokens, compiler = self._tokens, self._compiler
        if not tokens.eos.any():
            raise InvalidRequest("this model has no end-of-sequence token, so it cannot end a constrained answer")
        try:
            if kind == "json_schema":
                start = compiler.json_schema(grammar.json_schema, leading_space=bool(grammar.start_after))
            else:
                start = compiler.rules(_rules(grammar))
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
        root = pruned(parse_regex(grammar.regex))
    else:
        root = pruned(Either(tuple(map(literal, dict.fromkeys(grammar.choices.texts)))))
    if root is None:
        raise GrammarError("no text can satisfy it")
    return {"root": root}

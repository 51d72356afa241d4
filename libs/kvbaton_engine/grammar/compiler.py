"""Turns a request's grammar into one that a matcher can follow, or refuses it with the reason."""

import importlib
import importlib.metadata
from collections.abc import Iterable
from functools import partial
from typing import Literal, Protocol

from kvbaton.errors import InvalidRequest
from kvbaton.setup_error import SetupError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar import llguidance_compiler, parts
from kvbaton_engine.grammar.expressions import (
    NO_CHAR,
    Expression,
    GrammarError,
    Lookaround,
    Rules,
    Text,
    either,
    escaped,
    nodes,
)
from kvbaton_engine.grammar.gbnf import parse_gbnf
from kvbaton_engine.grammar.masks import MaskMaker
from kvbaton_engine.grammar.matcher import CompiledGrammar, Matcher
from kvbaton_engine.grammar.parts import Automaton, Delegated, Free, Junction, Leaf
from kvbaton_engine.grammar.regex import parse_regex
from kvbaton_engine.grammar.rules import RuleSet, finishable
from kvbaton_engine.grammar.schema.plain import Schema, plain_schema
from kvbaton_engine.grammar.tokens import Tokens

BackendName = Literal["llguidance", "xgrammar"]

MAX_GRAMMAR_BYTES = 4 << 20
_MAX_LEAF_BYTES = 1 << 20
_MAX_MARKER_BYTES = 256
_MAX_TRIGGERS = 1_024  # in one free text
_MAX_PARTS = 100_000  # with repeats written out
# A grammar with more leaves than this goes to llguidance, which compiles one in about a millisecond. Those that cannot
# be refused, since they have a fallback, then wait until an answer enters them.
_FEW_LEAVES = 8
_LEAVES = {"json_schema": "JSON schema", "regex": "regex", "ebnf": "EBNF grammar", "choices": "list of choices"}
_PADDING = Grammar(
    repeat=Grammar.Repeat(part=Grammar(one_of=Grammar.Parts(parts=[Grammar(text=" "), Grammar(text="\n")])), max=4)
)


class Backend(Protocol):
    """One library, with its tables for one vocabulary."""

    def rules(self, rules: RuleSet) -> Automaton: ...

    def lookarounds(self, regex: Expression) -> Automaton: ...

    def json_schema(self, schema: Schema, *, lenient: bool) -> Automaton: ...


def fingerprint(name: BackendName) -> str:
    """Equal for two workers only if they compute the same masks. Does not import the backend."""
    try:
        # llguidance also serves what xgrammar cannot.
        return ", ".join(f"{used} {importlib.metadata.version(used)}" for used in sorted({name, "llguidance"}))
    except importlib.metadata.PackageNotFoundError:
        raise SetupError(f"guided_decoding_backend is {name}: pip install 'kvbaton[{name}]'") from None


class GrammarCompiler:
    """Compiles grammars for one vocabulary. It is synchronous and starts no threads, so it works in a forked child."""

    def __init__(self, name: BackendName, vocabulary: Vocabulary) -> None:
        self._tokens = Tokens(vocabulary)
        self._llguidance = llguidance_compiler.Compiler(self._tokens)
        self._chosen: Backend = self._llguidance
        if name == "xgrammar":  # imported only now, since it brings torch and transformers
            module = importlib.import_module("kvbaton_engine.grammar.xgrammar_compiler")
            self._chosen = module.Compiler(self._tokens, self._llguidance)

    def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Raises InvalidRequest, with the reason, for a grammar that cannot be enforced."""
        if (size := grammar.ByteSize()) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"the grammar has {size} bytes, over the limit of {MAX_GRAMMAR_BYTES}")
        if not self._tokens.eos.any():
            raise InvalidRequest("this model has no end-of-sequence token, so it cannot end a constrained answer")
        leaves = {_leaf_key(leaf): leaf for leaf in _leaves(grammar)}
        few = len(leaves) <= _FEW_LEAVES
        # xgrammar's JSON has a space after each comma and colon, which the text so far may not have.
        backend = self._chosen if few and not grammar.written else self._llguidance
        compiled = {
            key: Leaf(partial(_compile_leaf, backend, leaf), is_json=leaf.HasField("json_schema"))
            for key, leaf in leaves.items()
        }
        for key, leaf in leaves.items():
            if few or not leaf.fallback_schema:
                _ = compiled[key].start
        try:
            graph = _Graph(self._tokens, compiled)
            start = graph.build(grammar, graph.end)
            matcher = Matcher(MaskMaker(self._tokens, graph.named_specials()), start.states)
            matcher.resume(grammar.written.encode())
        except GrammarError as error:
            raise InvalidRequest(f"cannot enforce the grammar: {error}") from None
        matcher.allowed()  # some grammars fail only at their first step
        return CompiledGrammar(matcher)


class _Graph:
    """Builds a grammar's parts from last to first, so that each knows what follows it."""

    def __init__(self, tokens: Tokens, leaves: dict[bytes, Leaf]) -> None:
        self.end = Junction(is_end=True)
        self._tokens = tokens
        self._leaves = leaves
        self._markers = set(tokens.specials.values())
        self._texts: set[bytes] = set()
        self._size = 0

    def named_specials(self) -> dict[int, bytes]:
        named = b"\xff".join(self._texts)  # no UTF-8 has this byte
        return {token: text for token, text in self._tokens.specials.items() if text and text in named}

    def build(self, grammar: Grammar, then: Junction) -> Junction:
        if not grammar.start_after:
            return self._body(grammar, then)
        then = self._body(grammar, then)
        if grammar.HasField("json_schema"):
            then = self._body(_PADDING, then)
        triggers = self._triggers([grammar.start_after])
        return Junction([Free(triggers, [], self._literal(triggers[0], then))])

    def _body(self, grammar: Grammar, then: Junction) -> Junction:
        self._size += 1
        if self._size > _MAX_PARTS:
            raise GrammarError(f"it has more than {_MAX_PARTS} parts, once its repeats are written out")
        match grammar.WhichOneof("kind"):
            case None:
                raise GrammarError("it is empty, or a part of it is: each needs a kind, such as a JSON schema")
            case "text":
                return self._literal(grammar.text.encode(), then)
            case "special_token":
                if (text := grammar.special_token.encode()) in self._tokens.eos_texts:
                    return self.end
                return self._literal(text, then, is_token=text in self._markers or bool(self._tokens.spelled(text)))
            case "free_text":
                free = grammar.free_text
                openings = self._triggers(text.lstrip() for text in free.not_starting_with)
                most = free.max_tokens if free.HasField("max_tokens") else None
                return then if most == 0 else Junction([Free(self._triggers(free.until), openings, then, most)])
            case "sequence":
                for part in reversed(grammar.sequence.parts):
                    then = self._inner(part, then)
                return then
            case "one_of":
                if not grammar.one_of.parts:
                    raise GrammarError("a one_of has no parts")
                return Junction([self._inner(part, then) for part in grammar.one_of.parts])
            case "repeat":
                return self._repeat(grammar.repeat, then)
        return Junction([Delegated(self._leaves[_leaf_key(grammar)], then)])

    def _inner(self, part: Grammar, then: Junction) -> Junction:
        if part.written:
            raise GrammarError("only the outermost grammar can have written text")
        return self.build(part, then)

    def _repeat(self, repeat: Grammar.Repeat, then: Junction) -> Junction:
        if not repeat.HasField("max"):
            start = Junction([then])
            start.options.append(self._inner(repeat.part, start))
        elif repeat.min > repeat.max:
            raise GrammarError(f"it repeats something at least {repeat.min} and at most {repeat.max} times")
        else:
            start = then
            for _ in range(repeat.max - repeat.min):
                start = Junction([self._inner(repeat.part, start), then])
        for _ in range(repeat.min):
            start = self._inner(repeat.part, start)
        return start

    def _literal(self, text: bytes, then: Junction, *, is_token: bool = False) -> Junction:
        self._texts.add(text)
        return Junction([parts.Literal(text, then, is_token)]) if text else then

    def _triggers(self, texts: Iterable[str]) -> list[bytes]:
        triggers = [text.encode() for text in texts]
        if len(triggers) > _MAX_TRIGGERS or not all(0 < len(trigger) <= _MAX_MARKER_BYTES for trigger in triggers):
            raise GrammarError(f"free text may have {_MAX_TRIGGERS} markers, each of 1 to {_MAX_MARKER_BYTES} bytes")
        self._texts.update(triggers)
        return triggers


def _leaves(grammar: Grammar) -> list[Grammar]:
    if grammar.WhichOneof("kind") in _LEAVES:
        return [grammar]
    inner = [grammar.repeat.part] if grammar.HasField("repeat") else [*grammar.sequence.parts, *grammar.one_of.parts]
    return [leaf for part in inner for leaf in _leaves(part)]


def _leaf_key(leaf: Grammar) -> bytes:
    return leaf.SerializeToString(deterministic=True)


def _compile_leaf(backend: Backend, leaf: Grammar) -> Automaton:
    kind = leaf.WhichOneof("kind") or ""
    try:
        if (size := leaf.ByteSize() - len(leaf.written.encode())) > _MAX_LEAF_BYTES:
            raise GrammarError(f"it has {size} bytes, over the limit of {_MAX_LEAF_BYTES}")
        if kind == "json_schema":
            return backend.json_schema(plain_schema(leaf.json_schema), lenient=leaf.lenient)
        rules = _rules(leaf)
        if kind == "regex" and any(isinstance(node, Lookaround) for node in nodes(rules.values())):
            return backend.lookarounds(rules["root"])
        return backend.rules(finishable(rules))
    except (GrammarError, RecursionError) as error:
        if kind == "json_schema" and leaf.fallback_schema:
            return _compile_leaf(backend, Grammar(json_schema=leaf.fallback_schema, lenient=leaf.lenient))
        reason = error if isinstance(error, GrammarError) else "it is nested too deeply"
        raise InvalidRequest(f"cannot enforce the {_LEAVES[kind]}: {reason}") from None


def _rules(grammar: Grammar) -> Rules:
    if grammar.HasField("ebnf"):
        return parse_gbnf(grammar.ebnf)
    if grammar.HasField("regex"):
        return {"root": parse_regex(grammar.regex)}
    return {"root": either(*(Text(escaped(text)) for text in dict.fromkeys(grammar.choices.texts))) or NO_CHAR}

"""The CPU time of compiling a grammar and of a token's mask, for an agent's tools and for some kinds of value.

python benchmarks/grammars.py HuggingFaceTB/SmolLM3-3B [--backend xgrammar]
"""

import argparse
import json
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.compiler import GrammarCompiler
from kvbaton_engine.grammar.tokens import has

TOOLS = 40
STRING = {"type": "string"}
PROSE = "The test fails because the cache is cleared before the second request arrives, so I will read that file."


def sequence(*parts: Grammar | str) -> Grammar:
    return Grammar(sequence={"parts": [Grammar(text=part) if isinstance(part, str) else part for part in parts]})


def text_or_calls(*, strict: bool) -> Grammar:
    def tool(number: int) -> Grammar:
        properties = {
            "path": STRING,
            "limit": {"type": "integer", "minimum": 1, "maximum": 1_000 + number},
            "mode": {"enum": ["read", "write", f"mode{number}"]},
            "lines": {"type": "array", "items": STRING},
            "since": STRING | {"format": "date"},
        }
        schema = json.dumps({"type": "object", "properties": properties, "required": ["path"]})
        arguments = Grammar(json_schema=schema, fallback_schema="" if strict else '{"type": "object"}', lenient=True)
        return sequence(f'tool_{number}", "arguments": ', arguments)

    free = Grammar(free_text={"until": ["<tool_call>"]})
    call = sequence('<tool_call>\n{"name": "', Grammar(one_of={"parts": map(tool, range(TOOLS))}), "}\n</tool_call>")
    return sequence(free, Grammar(repeat={"part": sequence(call, free)}))


def cases() -> dict[str, tuple[Grammar, str]]:
    def value(schema: object, example: object) -> tuple[Grammar, str]:
        return Grammar(json_schema=json.dumps(schema)), json.dumps(example)

    call = {"name": "tool_7", "arguments": {"path": "src/cache.py", "limit": 200, "lines": [PROSE]}}
    tagged = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    return {
        f"{TOOLS} tools, in free text": (text_or_calls(strict=False), " ".join([PROSE] * 10)),
        f"{TOOLS} tools, in a call": (text_or_calls(strict=False), tagged),
        f"{TOOLS} strict tools, in a call": (text_or_calls(strict=True), tagged),
        "A string": value(STRING, PROSE),
        "An email address": value(STRING | {"format": "email"}, "first.last@example.com"),
        "A set of strings": value({"items": STRING, "uniqueItems": True}, list(dict.fromkeys(PROSE.split()))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--backend", choices=["llguidance", "xgrammar"], default="llguidance")
    args = parser.parse_args()
    vocabulary = Vocabulary.load(Path(snapshot_download(args.model, allow_patterns=["*.json"])))
    compiler = GrammarCompiler(args.backend, vocabulary)
    print("| Grammar | Compiling, ms | A token's mask, ms |\n|---|---|---|")
    for name, (grammar, text) in cases().items():
        tokens = vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
        start = time.process_time()
        matcher = compiler.compile(grammar).matcher()
        compiled = time.process_time()
        for token in tokens:
            assert has(matcher.allowed(), token)
            matcher.advance(token)
        mask_s = (time.process_time() - compiled) / len(tokens)
        print(f"| {name} | {1e3 * (compiled - start):.0f} | {1e3 * mask_s:.2f} |")


if __name__ == "__main__":
    main()

"""Every schema of our pydantic and zod sets, on both engines: how many are served, and whether their answers are valid.

Answers are written at random through the masks of a real vocabulary. Each must pass jsonschema and the library itself.
"""

import json
import re
import subprocess
from pathlib import Path

import pydantic
import pytest

from kvbaton.errors import InvalidRequest
from kvbaton.text.vocabulary import Vocabulary
from support.grammar_bench import Bench
from support.pydantic_types import STRICTER_THAN_THEIR_SCHEMAS, TYPES, model_of
from support.validation import schema_errors

HERE = Path(__file__).parent
WALKS = 12
# zod 4.1 gives these the format "time", whose values all have an offset, and a pattern that forbids one.
CONTRADICTORY = {("zod-4.1", "time"), ("zod-4.1", "time in minutes")}
# zod 4.1 wants every key of such a record, and does not say so in its schema.
STRICTER = {("zod-4.1", "record by enum"), *(("pydantic", name) for name in STRICTER_THAN_THEIR_SCHEMAS)}


class Pydantic:
    def __init__(self):
        self.models = {name: model_of(name) for name in TYPES | STRICTER_THAN_THEIR_SCHEMAS}
        self.schemas = {name: model.model_json_schema() for name, model in self.models.items()}

    def errors(self, name, answer):
        try:
            self.models[name].model_validate_json(answer)
        except pydantic.ValidationError as error:
            return [str(error)]
        return []


class Zod:
    def __init__(self, node):
        self.node = node
        self.schemas = json.loads(node.stdout.readline())

    def errors(self, name, answer):
        print(json.dumps([name, answer]), file=self.node.stdin, flush=True)
        return json.loads(self.node.stdout.readline())


@pytest.fixture(scope="module", params=["llguidance", "xgrammar"])
def bench(request, smol):
    return Bench(request.param, Vocabulary.load(smol))


@pytest.fixture
def library(package):
    if package == "pydantic":
        yield Pydantic()
        return
    command = ["node", HERE / "zod/main.mjs", HERE.parents[1] / "build/zod", package]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as node:
        yield Zod(node)


@pytest.mark.parametrize("package", ["pydantic", "zod", "zod-4.1"])
def test_nearly_all_are_served_and_every_answer_is_valid(bench, package, library):
    refused, faults, checked = {}, {}, 0
    for name, schema in library.schemas.items():
        try:
            answers = bench.answers(schema, WALKS)
        except InvalidRequest as error:
            assert str(error).startswith("cannot enforce"), name  # and so came before any answer
            refused[name] = str(error)
            continue
        if not answers:
            faults[name] = "no walk ended"
        for answer in answers:
            errors = schema_errors(schema, answer, formats=(package, name) not in CONTRADICTORY)
            if (package, name) not in STRICTER:
                errors += library.errors(name, answer)
            if errors:
                faults[name] = answer, errors
        checked += len(answers)

    total = len(library.schemas)
    print(f"\n{package} on {bench.name}: {total - len(refused)} of {total} served, {checked} answers checked")
    print(*(f"  {name}: {reason}" for name, reason in (refused | faults).items()), sep="\n")
    assert not faults
    assert len(refused) <= 0.03 * total
    assert all(re.search(r'"\$?\w+".*\(at #', reason) for reason in refused.values())

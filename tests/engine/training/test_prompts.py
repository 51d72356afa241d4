import json

import pytest

from kvbaton.setup_error import SetupError
from kvbaton.text.prompt_file import Prompt, read_prompts
from kvbaton_engine.training.prompts import hold_out

TEXTS = ["Écris un haïku.", '{braces} and "quotes"', "one\u2028line"]
EXPECTED = [Prompt((("user", text),)) for text in TEXTS]
FORMATS = {
    "text": lambda text: text,
    "prompt": lambda text: json.dumps({"id": 1, "prompt": text}, ensure_ascii=False),
    "turns": lambda text: json.dumps({"turns": [text]}),
    "messages": lambda text: json.dumps({"messages": [{"role": "user", "content": text}]}),
    "parts": lambda text: json.dumps({"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]}),
}


def read(tmp_path, content, name="prompts.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("start", "between"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \n\n"), ("", "\r")])
def test_every_format_reads_the_same_however_it_is_saved(tmp_path, form, start, between):
    assert read(tmp_path, start + between.join(map(FORMATS[form], TEXTS * 2)), "prompts") == EXPECTED


def test_later_turns_are_kept_and_a_last_answer_is_left_to_the_model(tmp_path):
    said = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    records = [{"turns": ["a", "b"]}, {"prompt": "a", "messages": [{"role": r, "content": c} for r, c in said]}]
    assert read(tmp_path, "\n".join(map(json.dumps, records))) == [
        Prompt((("user", "a"),), ("b",)),
        Prompt(tuple(said[:-1])),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "not JSON"),
        ('{"question": "a"}', "should be an object with prompt, messages or turns"),
        ('["a"]', "should be an object"),
        ('{"prompt": 5}', "prompt should be text"),
        ('{"prompt": "\\ud800"}', ".*surrogates"),
        ('{"turns": "a"}', "turns should be a list"),
        ('{"messages": [{"from": "human", "value": "a"}]}', "each of messages should be an object whose role"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "messages has no message from the user"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(SetupError, match=f"prompts.jsonl:3: {message}"):
        read(tmp_path, f'{{"prompt": "a"}}\n\n{line}\n')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("prompts.CSV", 'id,prompt\n1,"a, b"\n', "is a table"),
        ("piped", json.dumps({"prompt": "a"}, indent=2), "piped:1: .*JSONL has one"),
        ("piped", json.dumps([{"prompt": "a"}], indent=2), "piped:1: .*JSONL has one"),
        ("piped", json.dumps([{"prompt": "a"}]), "piped:1: .*JSONL has one"),
        ("prompts.jsonl", "[" * 100_000, "prompts.jsonl:1: is nested too deeply"),
    ],
    ids=["table", "indented", "indented array", "array", "deep"],
)
def test_another_format_is_not_taken_for_lines_of_text(tmp_path, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize("text", ["[1, 2]", "[]", "{x} is what?", "[" * 100_000], ids=lambda text: text[:6])
def test_text_may_begin_with_a_bracket(tmp_path, text):
    assert read(tmp_path, text, "prompts.txt") == [Prompt((("user", text),))]


def test_a_file_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(SetupError, match="not UTF-8"):
        read(tmp_path, "a\nb".encode("utf-16"), "prompts.txt")


def test_what_is_held_out_is_never_trained_on_whatever_the_files_order():
    prompts = [Prompt((("user", str(i)),), later) for i in range(100) for later in [(), ("more",)]]
    training, held_out = hold_out(prompts)
    assert (len(training), len(held_out)) == (190, 5)
    assert not {prompt.messages for prompt in training} & {prompt.messages for prompt in held_out}
    assert hold_out(prompts[::-1]) == (training, held_out)
    with pytest.raises(SetupError, match="at least 2 different prompts"):
        hold_out(prompts[:2])

"""A model's chat template, rendered as transformers renders it."""

import hashlib
import json
import sys
from collections.abc import Mapping
from datetime import datetime
from io import StringIO
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvbaton.errors import InvalidRequest
from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError
from kvbaton.text.tokenizer import named_tokens


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` are the templates by name: "default", and for some models "tool_use"."""
        environment = _environment()
        self._special_tokens = special_tokens
        self.digest = hashlib.sha256(repr((sorted(sources.items()), special_tokens)).encode()).hexdigest()
        # The template for requests with tools. Its text also tells which formats the model writes.
        self.source = sources.get("tool_use") or sources.get("default", "")
        try:
            self._default = environment.from_string(sources["default"]) if "default" in sources else None
            self._with_tools = environment.from_string(self.source) if self.source else None
            self.variables = meta.find_undeclared_variables(environment.parse(self.source))  # those that it reads
        except TemplateSyntaxError as error:
            raise SetupError(f"the chat template has a mistake on line {error.lineno}: {error.message}") from None

    @property
    def shows_tools(self) -> bool:
        return "tools" in self.variables

    @staticmethod
    def load(folder: Path, override: str | None = None) -> "ChatTemplate":
        """`override` is a template, or the path of one, to use in place of the model's."""
        settings, spelled = read_json(folder / "tokenizer_config.json"), named_tokens(folder)
        if override:
            return ChatTemplate.given(override, spelled)

        sources = {path.stem: _read(path) for path in folder.glob("additional_chat_templates/*.jinja")}
        if (path := folder / "chat_template.jinja").is_file():
            sources["default"] = _read(path)
        elif isinstance(stored := settings.get("chat_template"), str):
            sources["default"] = stored
        elif stored:
            sources |= {entry["name"]: entry["template"] for entry in stored}
        return ChatTemplate(sources, spelled)

    @staticmethod
    def given(template: str, special_tokens: Mapping[str, str] | None = None) -> "ChatTemplate":
        """Makes a template from the config's `chat_template`, which is either the source or a path."""
        source = template if "{{" in template or "{%" in template else _read(Path(template).expanduser())
        return ChatTemplate({"default": source}, special_tokens or {})

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: Mapping[str, Any],
        most_chars: int = sys.maxsize,
    ) -> str:
        template = self._with_tools if tools else self._default
        if template is None:
            message = "this model has no chat template: use /v1/completions, or set chat_template in the config"
            raise InvalidRequest(message, param="messages")
        context = {"documents": None, **self._special_tokens, **variables, "messages": messages, "tools": tools}
        text = StringIO()
        try:
            for piece in template.generate(context):
                if text.tell() + len(piece) > most_chars:
                    break
                text.write(piece)
            else:
                return text.getvalue()
        except Exception as error:  # a template is a program, and fails as its input makes it
            raise InvalidRequest(f"the chat template refused the messages: {error!s:.500}", param="messages") from None
        message = f"the prompt has more than the {most_chars} characters allowed"
        raise InvalidRequest(message, param="messages", code="context_length_exceeded")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the chat template: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment

"""The log, as text for people or as JSON lines. A record's own fields are given as `extra={"fields": {...}}`."""

import json
import logging
import os
import re
from datetime import UTC, datetime

from kvbaton.setup_error import SetupError

_PACKAGES = ("kvbaton", "kvbaton_engine", "kvbaton_router", "kvbaton_ctx", "kvbaton_gen", "kvbaton_sidecar")


def start_logging(name: str) -> None:
    level = _setting("KVBATON_LOG_LEVEL", "info", "debug", "info", "warning", "error")
    layout = _setting("KVBATON_LOG_FORMAT", "text", "text", "json")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(name) if layout == "json" else _Text(name))
    logging.getLogger().addHandler(handler)
    for package in _PACKAGES:  # libraries stay at warnings
        logging.getLogger(package).setLevel(level.upper())


def _setting(variable: str, default: str, *choices: str) -> str:
    value = os.environ.get(variable, default)
    if value.lower() not in choices:
        raise SetupError(f"{variable} should be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")
    return value.lower()


class _Text(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(who)-13s %(message)s", "%H:%M:%S", defaults={"who": name})

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return super().formatMessage(record) + "".join(f" {key}={_word(value)}" for key, value in fields.items())


def _word(value: object) -> str:
    """Quoted unless it is plain, so that no value can pass for another field, another line or a terminal's command."""
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if re.fullmatch(r"[\w.,:/+-]+", text, re.ASCII) else json.dumps(text)


class _Json(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)

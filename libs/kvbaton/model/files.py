"""A model's settings files."""

import json
from pathlib import Path
from typing import Any

from kvbaton.setup_error import SetupError


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the model has no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return settings

"""A model's settings files."""

import json
from pathlib import Path
from typing import Any

from kvbaton.setup_error import SetupError

# Of a multimodal model's own keys, those that hold for the text model inside it.
_OUTER_KEYS = ("architectures", "eos_token_id", "tie_word_embeddings", "quantization_config", "compression_config")
# Gemma 3's published configs leave this to transformers' default, and its tokenizer is smaller.
_UNSTATED = {"gemma3_text": {"vocab_size": 262208}}


def read_config(folder: Path) -> dict[str, Any]:
    """A model's config.json; for a multimodal one, that of its text model."""
    config = read_json(folder / "config.json")
    if isinstance(text := config.get("text_config"), dict):
        config = text | {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    return _UNSTATED.get(str(config.get("model_type")), {}) | config


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a model's file. Returns an empty one if the file does not exist."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return settings

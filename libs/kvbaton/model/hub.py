"""A model's folder, from a path or from the Hugging Face hub."""

import glob
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)

MASK_EMBEDDING_FILE = "mask_embedding.pt"  # fetched only so that a draft head that has this file can be refused
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
    MASK_EMBEDDING_FILE,
]
# Repositories often hold the same weights several times over: ONNX, GGUF, the publisher's own format. So only these
# are fetched, and the shards that the index lists, which may have any names.
_WEIGHT_FILES = ["model*.safetensors"]
_HEAD_FILES = ["pytorch_model.bin"]  # all that the original authors of EAGLE-3 publish
MODEL_FILES = [*_SMALL_FILES, "*.safetensors", *_HEAD_FILES]


class HubOutOfReach(SetupError):
    pass


class MissingWeights(SetupError):
    def __init__(self, folder: Path, message: str) -> None:
        super().__init__(message)
        self.folder = folder


def fetch_model(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder that holds `model`, downloaded if it is a hub name. Without `weights`, only its small files."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists():
            raise SetupError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
        if model.startswith(("/", ".", "~")):
            raise SetupError(f"there is no folder {model}")
        folder = _download(model, revision, _SMALL_FILES)
        if weights and not _has_weights(folder):
            folder = _download_weights(model, revision, listed_shards(folder))
    if not (folder / "config.json").is_file():
        raise SetupError(f"{model} has no config.json; give a model in the Hugging Face format")
    return folder.absolute()


def find_model(model: str, revision: str | None = None) -> Path:
    """Like `fetch_model` without `weights`, but a model that has been downloaded is taken as it is.

    Asking the hub could move its name on to a newer commit, whose weights an offline start would then lack.
    """
    if not Path(model).expanduser().exists():
        from huggingface_hub import errors, snapshot_download

        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            folder = Path(
                snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=True)
            )
            if any(any(folder.glob(pattern)) for pattern in ("*.safetensors", *_HEAD_FILES)):
                return fetch_model(str(folder))
    return fetch_model(model, revision, weights=False)


def listed_shards(folder: Path) -> list[str]:
    """The files that the folder's index names, if it has one."""
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    return sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []


def _has_weights(folder: Path) -> bool:
    if shards := listed_shards(folder):
        return all((folder / name).is_file() for name in shards)
    is_pickled_head = (folder / _HEAD_FILES[0]).is_file() and _is_eagle3_head(folder)
    return is_pickled_head or (folder / "model.safetensors").is_file()


def _download_weights(name: str, revision: str | None, shards: list[str]) -> Path:
    log.info("downloading the weights of %s", name)
    bars = sys.stderr.isatty()  # they would garble a log
    folder = _download(name, revision, [*_SMALL_FILES, *_WEIGHT_FILES, *map(glob.escape, shards)], bars)
    if not any(folder.glob("*.safetensors")) and _is_eagle3_head(folder):
        folder = _download(name, revision, _HEAD_FILES, bars)
    return folder


def _is_eagle3_head(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and b'"draft_vocab_size"' in config.read_bytes()


def _download(name: str, revision: str | None, files: list[str], bars: bool = False) -> Path:
    # Imported here, as it takes a while and a folder does not need it.
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        bar_class = tqdm if bars else Hidden
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar_class))
    except errors.GatedRepoError:
        problem = f"{name} is gated: ask for access at {constants.ENDPOINT}/{name}, then {log_in}"
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"{name} is neither a folder nor a model on the hub: check the name, or if it is private, {log_in}"
    except errors.LocalEntryNotFoundError:
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"{constants.ENDPOINT} cannot be reached"
        problem = f"{name} is not in the cache, and {cause}: download it while online, or give a folder"
        raise HubOutOfReach(problem) from None
    except Exception as error:  # the disk's, the HTTP client's and Xet's errors share no narrower base
        problem = f"cannot download {name}: {' '.join(str(error).split())}"
    raise SetupError(problem)

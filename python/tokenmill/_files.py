"""Text files as people save them, and a model's files from a folder or the Hugging Face Hub."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from tokenmill import _log
from tokenmill.errors import CheckpointError

_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHTS = ["model*.safetensors"]
_HEAD_WEIGHTS = ["model.safetensors", "pytorch_model.bin"]
_ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line ends."""
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_model_json(path: Path) -> dict[str, Any]:
    """A JSON object that a model may come without."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def find_model(
    name: str | os.PathLike[str], revision: str | None, *, weights: bool, is_head: bool = False
) -> Path:
    """The folder `name`, or a copy of the Hub repository `name`.

    A drafter's head has no tokenizer, and its weights may be pickled.
    """
    if name == "":
        raise ValueError("the model's name is empty: give a folder or a Hugging Face Hub id")
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"a revision needs a Hub id, and {path} is a folder")
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file: give the model's folder")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {path}")
    return _from_hub(name, revision, weights, is_head)


def _from_hub(repository: str, revision: str | None, weights: bool, is_head: bool) -> Path:
    import huggingface_hub  # Slow to import, and of no use for a folder.

    cached = None
    try:
        if revision is None:
            config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
            if isinstance(config, str) and _can_load(Path(config).parent, weights, is_head):
                cached = Path(config).parent
                # Other tools fetch only what they read. This one's absence would go unnoticed.
                if is_head or (cached / "generation_config.json").exists():
                    return cached
        folder = huggingface_hub.snapshot_download(
            repository,
            revision=cached.name if cached else revision,
            allow_patterns=_SMALL_FILES
            + ((_HEAD_WEIGHTS if is_head else _WEIGHTS) if weights else []),
            ignore_patterns=["*/*"],
        )
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        if cached is None:
            raise _not_supplied(repository, error) from error
        _log.warning(
            f"the cached {repository} has no generation_config.json, which may name more end "
            f"tokens, and the Hub cannot be asked for it: {_hub_failure(error)}"
        )
        return cached
    return Path(folder)


def find_adapter(name: str | os.PathLike[str]) -> Path:
    """The PEFT folder `name`, or a copy of the Hub repository `name`.

    A folder that is missing is left for the core to report, since it may have the adapter cached.
    """
    path = Path(name).expanduser()
    is_id = isinstance(name, str) and name.count("/") == 1 and not name.startswith((".", "/", "~"))
    if not is_id or path.exists():
        return path.absolute()
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(str(name), "adapter_config.json")
        if isinstance(config, str):
            folder = Path(config).parent
            if any((folder / file).exists() for file in _ADAPTER_WEIGHTS):
                return folder
        files = ["adapter_config.json", *_ADAPTER_WEIGHTS]
        return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=files))
    except Exception as error:
        raise _not_supplied(str(name), error) from error


def _not_supplied(repository: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{repository!r} is not a folder, and the Hugging Face Hub did not supply it: "
        f"{_hub_failure(error)}"
    )


def _hub_failure(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on the Hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model; check the name, or set HF_TOKEN if it is private"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    return " ".join(str(error).split()) or type(error).__name__


def _can_load(folder: Path, weights: bool, is_head: bool) -> bool:
    if is_head:
        return not weights or any((folder / name).exists() for name in _HEAD_WEIGHTS)
    needed = {"tokenizer.json", "tokenizer_config.json"}
    if weights:
        shards = read_model_json(folder / "model.safetensors.index.json").get("weight_map")
        needed |= set(shards.values()) if isinstance(shards, dict) else {"model.safetensors"}
    return all((folder / name).exists() for name in needed)

"""Text files as people save them, and a model's files from a folder or the Hugging Face Hub."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from tokenmill import _log
from tokenmill.errors import CheckpointError

# In the order of preference.
_VOCABULARY_FILES = ["tokenizer.json", "tekken.json", "tokenizer.model*", "tiktoken.model"]
_VOCABULARY_FILES += ["vocab.json", "vocab.txt"]
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = [
    *_VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("chat_template.json", "processor_config.json"),
]
_SMALL_FILES = [
    *_TOKENIZER_FILES,
    *("config.json", "generation_config.json", _INDEX),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    "[0-9]*_*/config.json",  # of sentence-transformers' modules
]
_PICKLED = "pytorch_model.bin"
_WEIGHTS = [_SINGLE, _INDEX, _PICKLED, f"{_PICKLED}.index.json"]  # in the order of preference
_ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Path's own method raises a RuntimeError for an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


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


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    # PyYAML follows YAML 1.1, where 1e-6 is text.
    exponent = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, "-+0123456789")
    text = read_text(path)
    try:
        values = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        unseen = "\t" in text or "\xa0" in text
        hint = "; use plain spaces, not tabs or no-break spaces" if unseen else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{path}{where}: {problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:  # The second is for a date that does not exist.
        raise ValueError(f"{path}: {error}") from None
    if values is not None and not isinstance(values, dict):
        raise ValueError(f"{path} must hold lines of the form 'name: value'")
    return {str(name): value for name, value in (values or {}).items()}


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

    A drafter's head has no tokenizer.
    """
    if name == "":
        raise ValueError("the model's name is empty: give a folder or a Hugging Face Hub id")
    path = user_path(name)
    if path.suffix == ".gguf" or (any(path.glob("*.gguf")) and not _has_weights(path)):
        raise _gguf_refusal(path)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"a revision needs a Hub id, and {path} is a folder")
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file: give the model's folder")
    if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {path}")
    folder = _small_files(name, revision, is_head)
    if name.upper().endswith("GGUF") and not (folder / "tokenizer_config.json").exists():
        raise _gguf_refusal(name)
    if weights and lacks_weights(name, folder):
        fetch_weights(name, folder)
    return folder


def find_vocabulary(folder: Path) -> Path | None:
    """The file that holds the tokenizer's vocabulary."""
    found = (path for pattern in _VOCABULARY_FILES for path in sorted(folder.glob(pattern)))
    return next(found, None)


def find_tokenizer_files(folder: Path) -> list[Path]:
    """All of them, or none if there is no vocabulary."""
    if find_vocabulary(folder) is None:
        return []
    return [path for pattern in _TOKENIZER_FILES for path in sorted(folder.glob(pattern))]


def lacks_weights(name: str | os.PathLike[str], folder: Path) -> bool:
    """Whether `folder`, which `find_model` gave for `name`, is a Hub copy with weights to come."""
    if user_path(name).is_dir():
        return False
    files = weight_files(folder)
    has_own = files and all((folder / file).exists() for file in files)
    return not (has_own and all(map(_has_weights, _dense_layers(folder))))


def _dense_layers(folder: Path) -> list[Path]:
    """The folders of those that sentence-transformers puts after the pooling."""
    return [config.parent for config in sorted(folder.glob("[0-9]*_Dense/config.json"))]


def fetch_weights(name: str | os.PathLike[str], folder: Path) -> None:
    """Completes that copy, from the same commit."""
    for layer in _dense_layers(folder):
        for file in (_SINGLE, _PICKLED):
            if not _has_weights(layer):
                _fetch(str(name), folder, [f"{layer.name}/{file}"])
    for first in _WEIGHTS:
        if not (folder / first).exists():
            _fetch(str(name), folder, [first])
        if (folder / first).exists():
            lacking = [file for file in weight_files(folder) if not (folder / file).exists()]
            _fetch(str(name), folder, lacking)
            return


def fetch_modules(name: str | os.PathLike[str], folder: Path) -> None:
    """sentence-transformers' files, which a Hub copy lacks if transformers has made it."""
    if user_path(name).is_dir() or (folder / "modules.json").exists():
        return
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(
            str(name), revision=folder.name, allow_patterns=_SMALL_FILES
        )
    except Exception as error:
        _warn_of_gap(str(name), "modules.json, which may say how to pool", error)


def _warn_of_gap(repository: str, file: str, error: Exception) -> None:
    why = _hub_failure(error)
    _log.warning(f"the cached {repository} has no {file}, and the Hub cannot be asked: {why}")


def _fetch(repository: str, folder: Path, files: list[str]) -> None:
    """Those that the commit has. On this thread, as Ctrl-C would wait for `snapshot_download`'s."""
    import huggingface_hub

    try:
        offered = huggingface_hub.list_repo_files(repository, revision=folder.name)
        for file in files:
            if file in offered:
                huggingface_hub.hf_hub_download(repository, file, revision=folder.name)
    except Exception as error:
        raise _not_supplied(repository, error) from error


def weight_files(folder: Path) -> list[str]:
    """The one that the folder has, or the shards that its index names."""
    first = next((file for file in _WEIGHTS if (folder / file).exists()), _INDEX)
    if not first.endswith(".json"):
        return [first]
    places = read_model_json(folder / first).get("weight_map")
    return sorted(set(map(str, places.values()))) if isinstance(places, dict) else []


def _small_files(repository: str, revision: str | None, is_head: bool) -> Path:
    import huggingface_hub  # Slow to import, and of no use for a folder.

    cached = None
    try:
        if revision is None:
            config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
            if isinstance(config, str) and (is_head or _has_tokenizer(Path(config).parent)):
                cached = Path(config).parent
                if is_head or _is_whole(cached):
                    return cached
        folder = huggingface_hub.snapshot_download(
            repository, revision=cached.name if cached else revision, allow_patterns=_SMALL_FILES
        )
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        if cached is None:
            raise _not_supplied(repository, error) from error
        if not any((cached / file).exists() for file in ("generation_config.json", "modules.json")):
            gap = "generation_config.json or modules.json, which may name end tokens or a pooling"
            _warn_of_gap(repository, gap, error)
        return cached
    return Path(folder)


def _has_tokenizer(folder: Path) -> bool:
    path = find_vocabulary(folder)
    configured = (folder / "tokenizer_config.json").exists()
    return path is not None and (configured or path.name == "tekken.json")


def _is_whole(folder: Path) -> bool:
    """Other tools fetch only what they read. These files' absence would go unnoticed."""
    scales_images = (folder / "preprocessor_config.json").exists() or (
        "image_processor" in read_model_json(folder / "processor_config.json")
    )
    if not scales_images and "vision_config" in read_model_json(folder / "config.json"):
        return False
    generates = (folder / "generation_config.json").exists()
    return _has_weights(folder) and generates and not (folder / "modules.json").exists()


def _has_weights(folder: Path) -> bool:
    return any((folder / file).exists() for file in _WEIGHTS)


def _gguf_refusal(model: str | Path) -> CheckpointError:
    return CheckpointError(
        f"{model}: GGUF is not supported; use the model in safetensors, such as AWQ or GPTQ"
    )


def find_adapter(name: str | os.PathLike[str]) -> Path:
    """The PEFT folder `name`, or a copy of the Hub repository `name`.

    A folder that is missing is left for the core to report, since it may have the adapter cached.
    """
    path = user_path(name)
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
        files = ["adapter_config.json", *_TOKENIZER_FILES]
        folder = Path(huggingface_hub.snapshot_download(str(name), allow_patterns=files))
    except Exception as error:
        raise _not_supplied(str(name), error) from error
    _fetch(str(name), folder, _ADAPTER_WEIGHTS)
    return folder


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

"""The adapters that the operator has loaded, by the names that clients call them."""

import contextlib
import itertools
import shutil
import socket
import tempfile
import threading
import weakref
from pathlib import Path

from tokenmill import LLM
from tokenmill._files import find_tokenizer_files, user_path
from tokenmill._options.lora import listed_adapters
from tokenmill._server.errors import ApiError, invalid
from tokenmill._server.settings import ServerSettings
from tokenmill.errors import CheckpointError
from tokenmill.executor.request import LoRARequest

_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


class Adapters:
    """Any thread may use it. Requests get only ids, so none can bring back what was unloaded.

    The engine reads an adapter again after an eviction, so it is given a private copy of the files.
    """

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self._llm = llm
        self._model_names = (*settings.model_names, *settings.unlisted_names)
        self._by_name: dict[str, LoRARequest] = {}
        self._lock = threading.Lock()
        # Ranks on other machines would not see a copy. They refuse files that have changed.
        self._copies = (
            len({rank["host"] for rank in llm.info["ranks"]} | {socket.gethostname()}) == 1
        )
        self._ids = itertools.count()  # The first replace those that the LLM has loaded.
        for listed in listed_adapters(llm.args):
            self._load_at_start("lora_dir", listed.name, listed.path)
        for name, folder in settings.adapters:
            self._load_at_start("--lora-modules", name, folder)

    def _load_at_start(self, setting: str, name: str, folder: str) -> None:
        if name in (*self._by_name, *self._model_names):
            raise ValueError(f"{setting}: two models would be called {name!r}")
        try:
            self.load(name, folder)
        except ApiError as error:
            raise ValueError(f"{setting}: {error}") from None

    def names(self) -> list[str]:
        with self._lock:
            return list(self._by_name)

    def get(self, name: str | None) -> LoRARequest | None:
        return None if name is None else self._by_name.get(name)

    def load(self, name: str, folder: str) -> None:
        """An adapter of the same name serves until this one is ready."""
        if not 0 < len(name) <= 200:
            raise invalid("lora_name", "must have from 1 to 200 characters")
        if name in self._model_names:
            raise invalid("lora_name", "is the model's own name")
        if not 0 < len(folder) <= 4096:
            raise invalid("lora_path", "must have from 1 to 4096 characters")
        with self._lock:
            adapter = LoRARequest(name, next(self._ids))
        source = original = user_path(folder)  # never a Hub id
        try:
            if self._copies and original.is_dir():
                source = Path(tempfile.mkdtemp(prefix="tokenmill-adapter-"))
                weakref.finalize(adapter, shutil.rmtree, source, ignore_errors=True)
                _copy_files(original, source)
            self._llm.load_lora_adapter(LoRARequest(name, adapter.lora_int_id, source))
        except (CheckpointError, OSError) as error:
            message = str(error).replace(str(source), str(original))
            raise ApiError(400, message, param="lora_path") from None
        with self._lock:
            replaced = self._by_name.get(name)
            self._by_name[name] = adapter
        if replaced:
            self._forget(replaced)

    def unload(self, name: str) -> None:
        with self._lock:
            adapter = self._by_name.pop(name, None)
        if adapter is None:
            message = f"there is no adapter {name[:200]!r}"
            raise ApiError(404, message, param="lora_name", code="model_not_found")
        self._forget(adapter)

    def _forget(self, adapter: LoRARequest) -> None:
        with contextlib.suppress(ValueError):  # The engine drops one that it fails to read again.
            self._llm.unload_lora_adapter(adapter.lora_int_id)


def _copy_files(original: Path, copy: Path) -> None:
    def versions() -> dict[Path, tuple[int, int, int]]:
        names = [
            *map(Path, _FILES),
            *(one.relative_to(original) for one in find_tokenizer_files(original)),
        ]
        found = {name: (original / name).stat() for name in names if (original / name).is_file()}
        return {name: (one.st_ino, one.st_size, one.st_mtime_ns) for name, one in found.items()}

    for name in (before := versions()):
        (copy / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(original / name, copy / name)
    if versions() != before:
        raise CheckpointError(f"the files in {original} changed while they were read")

"""The adapters that the operator has loaded, by the names that clients call them."""

import contextlib
import itertools
import threading
from pathlib import Path

from tokenmill import LLM
from tokenmill._server.errors import ApiError, invalid
from tokenmill.errors import CheckpointError
from tokenmill.executor.request import LoRARequest


class Adapters:
    """Any thread may use it. Requests get only ids, so none can bring back what was unloaded."""

    def __init__(self, llm: LLM, model_names: tuple[str, ...]) -> None:
        self._llm = llm
        self._model_names = model_names
        self._ids = itertools.count(1)
        self._by_name: dict[str, LoRARequest] = {}
        self._lock = threading.Lock()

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
            number = next(self._ids)
        try:
            self._llm.load_lora_adapter(LoRARequest(name, number, Path(folder)))  # never a Hub id
        except CheckpointError as error:
            raise ApiError(400, str(error), param="lora_path") from None
        with self._lock:
            replaced = self._by_name.get(name)
            self._by_name[name] = LoRARequest(name, number)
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

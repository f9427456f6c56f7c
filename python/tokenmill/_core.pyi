"""The C++ engine. Dictionaries are keyed by the member names in include/tokenmill."""

from array import array
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

VERSION: str
# The tables of fields, by path in EngineConfig or Request: meaning, (least, most, above), default.
ROWS: dict[str, tuple[str, tuple[int, int, bool] | None, Any]]
# The registry: model type, class in transformers, names of models.
FAMILIES: list[tuple[str, str, str]]
TOWERS: list[tuple[str, str]]
# Why a choice ended.
RUNNING: int
END_TOKEN: int
STOP_TOKEN: int
STOP_SEQUENCE: int
LENGTH: int
CANCELLED: int

# The likeliest tokens, then the chosen one. Each is an int32 id, a float32 log-probability and an
# int32 rank.
Position: TypeAlias = bytes
# index, new tokens, their positions, their float32 logits, cumulative log-probability, reason,
# int16 routed experts, layer outputs
Choice: TypeAlias = tuple[
    int,
    list[int],
    list[Position],
    bytearray | None,
    float | None,
    int,
    bytearray | None,
    bytearray | None,
]
# On time.monotonic()'s clock: arrived, first scheduled, first token, last token.
# Then cached tokens, generated tokens, generation steps, drafted tokens, accepted drafts.
Metrics: TypeAlias = tuple[float, float | None, float | None, float | None, int, int, int, int, int]
# request, is final, error, choices with news, prompt positions, float32 context logits or an
# encoder's output, metrics, whether the error is that the engine was not ready
Response: TypeAlias = tuple[
    int, bool, str | None, list[Choice], list[Position], bytearray | None, Metrics, bool
]
# request, the prompt and the output so far, float32 logits to edit in place, choice
LogitsRow: TypeAlias = tuple[int, list[int], bytearray, int]
# request, choice, the prompt and the output so far, the most drafts to give
DraftRow: TypeAlias = tuple[int, int, list[int], int]

# Whether an array's items, and an object's keys, must differ there. Then where its members lead, as
# indices into the list of places, or -1: by key, any other key, by index, any later index.
Place: TypeAlias = tuple[bool, bool, dict[str, int], int, list[int], int]

def set_log_level(level: int, /) -> None: ...
def check_settings(config: dict[str, Any], /) -> None:
    """It reads no file. The error has a line for each fault."""

def check_config(config: dict[str, Any], /) -> None: ...
def check_model(config: dict[str, Any], /) -> None: ...
def model_sizes(config: dict[str, Any], /) -> tuple[int, int, int]:
    """Of the vocabulary, of a layer's experts, and of a token's choice among them."""

def encoder_info(config: dict[str, Any], /) -> dict[str, Any] | None:
    """None if the model generates. It reads no weights."""

def spec_file_options() -> list[tuple[str, str, str, str, list[str]]]:
    """Table, name, type, meaning, and for a section the tables of its options."""

def cpu_cores() -> int: ...
def gpu_ids() -> list[str]: ...
def serve_rank(ticket: str, rank: int, gpu: int | None, /) -> None: ...
def serve_launched_rank() -> None: ...

class Rendezvous:
    def __init__(self, host: str, /) -> None: ...
    def ticket(self) -> str: ...
    def cancel(self, reason: str, /) -> None: ...

class Grammar:
    def __init__(self, library: int, matcher: int, /) -> None:
        """Takes llguidance's handle from dlopen, and ownership of one of its matchers."""
    def keep_unique(self, places: list[Place], spellings: Spellings, /) -> None:
        """Before its first use. The first place is that of the whole value."""

class Spellings:
    def __init__(self, tokens: list[bytes], /) -> None:
        """Each token's bytes; none for a special token."""

class WordCache:
    """A text's first word has a space before it in its key, and no other word has."""

    def add(self, words: list[str], ids: list[list[int]], /) -> None: ...
    def look_up(self, texts: list[str], unknown: set[str], /) -> list[list[int] | None]:
        """None for a text with words that are not known. Those go into `unknown`."""

class AdapterWeights:
    def __init__(self, config: str, tensors: dict[str, Any], /) -> None:
        """Copies C-contiguous float32 arrays."""

class SegmentContent:
    def __init__(
        self,
        kind: str,
        values: Any,
        grid: tuple[int, int, int] = (1, 0, 0),
        frame_step: float = 1.0,
        digest: bytes = b"",
    ) -> None:
        """Copies a C-contiguous float32 array of "embeddings", "features" or "patches"."""
    @staticmethod
    def of_pixels(
        pictures: list[bytes],
        scale: list[float],
        shift: list[float],
        grid: tuple[int, int, int],
        frame_step: float = 1.0,
        digest: bytes = b"",
    ) -> SegmentContent:
        """Copies each picture's RGB bytes."""

class ImageEncoder:
    def __init__(self, config: dict[str, Any], /) -> None: ...
    def info(self) -> dict[str, int]: ...
    def encode(self, image: SegmentContent, /) -> bytearray:
        """From pixels or patches to float32 [tokens, width]."""

class Engine:
    def __init__(
        self,
        config: dict[str, Any],
        process: Callable[[list[LogitsRow], bool], None],
        draft: Callable[[list[DraftRow]], list[list[int]]],
        may_end_thinking: Callable[[int, int, list[int]], bool],
        beam_endings: Callable[[int, list[int]], array[int]],
        /,
    ) -> None:
        """The engine's thread calls `process(rows, batched)`, `draft(rows)`,
        `may_end_thinking(request, choice, new_tokens)` and `beam_endings(request, output)`."""
    def info(self) -> dict[str, Any]: ...
    def submit(
        self, prompts: list[list[int]], settings: list[dict[str, Any]], ids: list[int], /
    ) -> None:
        """Accepts all the requests or none, and appends their ids to `ids`."""
    def await_responses(self) -> list[Response]: ...
    def cancel(self, requests: list[int], choice: int | None, /) -> None: ...
    def load_adapter(self, adapter: dict[str, Any], /) -> None: ...
    def inspect_adapter(self, adapter: dict[str, Any], /) -> tuple[bytes, int]: ...
    def unload_adapter(self, id: int, /) -> None: ...
    def adapters(self) -> list[dict[str, Any]]: ...
    def update_weights(self, tensors: list[tuple[str, Any]], more: bool, /) -> None:
        """Each is an array, a tensor with `__dlpack__`, or (safetensors' dtype, shape, bytes). One
        that is none of these abandons an open update."""
    def abandon_update(self) -> None: ...
    def sleep(self, kv_cache: bool, weights: Literal["stay", "host", "discard"], /) -> None: ...
    def wake_up(self, kv_cache: bool, weights: bool, /) -> None: ...
    def reset_prefix_cache(self) -> None: ...
    def pause(self, cancel: bool, hold: bool, /) -> None: ...
    def resume(self) -> None: ...
    def readiness(self) -> dict[str, Any]: ...
    def statistics(self) -> dict[str, int]: ...
    def take_iteration_stats(self, milliseconds: int, /) -> list[dict[str, Any]]: ...
    def take_kv_cache_events(self, milliseconds: int, /) -> list[dict[str, Any]]: ...
    def take_kernel_times(self) -> list[dict[str, Any]]: ...
    def audit(self) -> None: ...
    def shutdown(self, milliseconds: int, /) -> bool:
        """Tells the engine to stop, and returns whether it has within that time."""

"""A model's way in for images and videos. Pillow is imported when the first one comes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill._files import read_model_json
from tokenmill._images.layout import Expanded, expand_ids, expand_text, spell
from tokenmill._options.llm_args import LlmArgs
from tokenmill._text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from tokenmill._images.items import ItemCache, Limits
    from tokenmill._images.processor import Processor, Source


class MediaPrompt(NamedTuple):
    prompt: str | list[int]
    data: Mapping[str, Sequence[Any]]  # by modality, in the order of their placeholders
    adjusted: Mapping[str, Any] | None = None  # mm_processor_kwargs
    add_special_tokens: bool = True
    salt: str | None = None


def need_pillow() -> None:
    try:
        import PIL  # noqa: F401
    except ModuleNotFoundError:
        raise ValueError("images need Pillow: pip install 'tokenmill[vision]'") from None


class Media:
    """Any thread may use it."""

    def __init__(self, folder: Path, args: LlmArgs, info: Mapping[str, Any]) -> None:
        self._folder = folder
        self._args = args
        self._tower = info["tower"]
        self._max_tokens: int = info["max_seq_len"]
        self.embedding_width: int = info.get("embedding_width", 0)  # A tower alone has none.
        # Beside a count, vLLM takes sizes for its profiling run.
        self._counts: dict[str, Any] = {
            name: most.get("count") if isinstance(most, Mapping) else most
            for name, most in (args.limit_mm_per_prompt or {}).items()
        }
        self.has_tower = self._tower is not None

    def check_settings(self) -> None:
        """So that a mistake shows at the start, and not with the first image."""
        args = self._args
        for name, most in self._counts.items():
            if not isinstance(most, int) or most < 0:
                raise ValueError(f"limit_mm_per_prompt's {name} must be a count, not {most!r}")
        if (folder := args.allowed_local_media_path) and not Path(folder).expanduser().is_dir():
            raise ValueError(f"allowed_local_media_path: there is no folder {folder}")
        for host in args.allowed_media_domains or ():
            if not host or set(host) & set("/@*, "):
                raise ValueError(f"allowed_media_domains takes HOST or HOST:PORT, not {host!r}")
        if self.has_tower and args.mm_processor_kwargs:
            self.processor("image")

    def processor(self, modality: str, adjusted: Mapping[str, Any] | None = None) -> Processor:
        """Raises, with the reason, unless the model takes the modality."""
        if not self.has_tower:
            raise ValueError(f"{self._why_no_tower()}: take the {modality} out of the conversation")
        need_pillow()
        from tokenmill._images.families import make_processor

        if not isinstance(adjusted, Mapping | None):
            raise ValueError(f"mm_processor_kwargs must be a dict, not {adjusted!r:.100}")
        settings = {**(self._args.mm_processor_kwargs or {}), **(adjusted or {})}
        processor = make_processor(self._source, settings)
        if modality not in processor.placeholders:
            takes = " and ".join(processor.placeholders)
            raise ValueError(f"this model takes {takes}, and no {modality!s:.100}")
        return processor

    def placeholder(self, tokenizer: Tokenizer, modality: str) -> str:
        """As a chat template writes it."""
        return spell(tokenizer, self.processor(modality).placeholders[modality].framed)

    def limits(self, tokens: int | None = None, memory: int | None = None) -> Limits:
        from tokenmill._images.items import Limits
        from tokenmill._images.urls import Allowed

        args = self._args
        allowed = Allowed(args.allowed_media_domains or (), args.allowed_local_media_path or None)
        return Limits(tokens or self._max_tokens, args.max_image_pixels, allowed, memory)

    def expand(
        self,
        given: MediaPrompt,
        need_tokenizer: Callable[[str], Tokenizer],
        limits: Limits | None = None,
    ) -> Expanded:
        """The prompt with each placeholder replaced by its image's tokens."""
        for modality, listed in given.data.items():
            processor = self.processor(modality, given.adjusted)
            most = self._counts.get(modality, len(listed))
            if len(listed) > most:
                raise ValueError(f"limit_mm_per_prompt's {modality} is {most}, not {len(listed)}")
        from tokenmill._images.items import ItemMaker

        maker = ItemMaker(processor, self._cache, limits or self.limits(), given.salt)
        groups = {
            processor.placeholders[modality]: maker.make(modality, listed)
            for modality, listed in given.data.items()
        }
        if isinstance(given.prompt, str):
            check_text(given.prompt)
            tokenizer = need_tokenizer("a text prompt")
            return expand_text(given.prompt, groups, tokenizer, given.add_special_tokens)
        return expand_ids(
            given.prompt, groups, lambda text: need_tokenizer("an image").encode(text, False)
        )

    def close(self) -> None:
        vars(self).pop("_cache", None)

    @functools.cached_property
    def _source(self) -> Source:
        from tokenmill._images.families import read_source

        return read_source(self._folder, self._tower)

    @functools.cached_property
    def _cache(self) -> ItemCache:
        from tokenmill._images.items import ItemCache

        return ItemCache()

    def _why_no_tower(self) -> str:
        config = read_model_json(self._folder / "config.json")
        if "vision_config" not in config:
            return "this model takes only text"
        if self._args.language_model_only or self._args.disable_mm_encoder:
            return "this model was loaded without its vision tower, and takes only text"
        return (
            f"no vision tower is loaded for this {config.get('model_type')}, so it takes only text"
        )


def by_modality(prompt: Mapping[str, Any], key: str) -> dict[str, Sequence[Any]]:
    """Those that a prompt's dict has any of. One image, or one video, needs no list."""
    if not isinstance(given := prompt.get(key) or {}, Mapping):
        raise ValueError(f"{key} must be a dict such as {{'image': [image]}}")
    listed = {}
    for modality, value in given.items():
        is_list = isinstance(value, list | tuple)
        if modality == "video" and is_list and value:
            is_list = not (isinstance(value[-1], Mapping) or _is_frame(value[0]))
        elif modality == "image" and getattr(value, "ndim", 0) == 4:
            is_list = True
        if value is not None and (items := list(value) if is_list else [value]):
            listed[modality] = items
    return dict(listed)


def _is_frame(value: Any) -> bool:
    is_image = hasattr(value, "getpixel") or isinstance(value, str | bytes | Path)
    return is_image or getattr(value, "ndim", 0) in (2, 3)

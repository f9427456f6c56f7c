"""The forms that a prompt can take, and making prompts with images."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict

from tokenmill._files import find_model, read_model_json
from tokenmill._images.layout import spell
from tokenmill._images.media import need_pillow
from tokenmill._options.llm_args import MAX_IMAGE_PIXELS
from tokenmill._options.settings import refuse
from tokenmill._text.conversation import render_chat
from tokenmill._text.tokenizer import Tokenizer
from tokenmill._text.tokenizer_files import load_tokenizer

__all__ = ["EmbedsPrompt", "PromptInputs", "TextPrompt", "TokensPrompt"]
__all__ += ["default_multimodal_input_loader", "load_image"]


class _Media(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    multi_modal_embeddings: dict[str, Any]
    multi_modal_uuids: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Media):
    prompt: str


class TokensPrompt(_Media):
    prompt_token_ids: list[int]


class _Mask(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_embeds_mask: Any


class EmbedsPrompt(_Mask):
    prompt_embeds: Any


PromptInputs: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt | EmbedsPrompt


def load_image(image: Any, format: str = "pil", device: str = "cpu") -> Any:
    """An upright RGB PIL image, from a path, a URL, a file's bytes, an array or an image.

    `format` and `device` are TensorRT-LLM's, and change nothing.
    """
    need_pillow()
    from tokenmill._images.items import Limits, open_picture
    from tokenmill._images.urls import Allowed

    with open_picture(image, Limits(0, MAX_IMAGE_PIXELS, Allowed())).rgb() as loaded:
        return loaded.copy()  # of no file, and not the caller's own


def default_multimodal_input_loader(
    *,
    tokenizer: Any = None,
    model_dir: str | os.PathLike[str],
    model_type: str | None = None,
    modality: str = "image",
    prompts: Sequence[str],
    media: Sequence[Any] | None = None,
    image_data_format: str = "pt",
    num_frames: int = 8,
    mm_embeddings: Sequence[Any] | None = None,
    device: str = "cpu",
) -> list[TextPrompt]:
    """Puts each question through the chat template, after its images.

    `media` has an image, or a list of them, for each prompt; all of it goes to a single prompt. A
    video is a list of frames, of which `num_frames` are kept, evenly spaced. The model's own files
    stand in for `model_type`, and `image_data_format` and `device` change nothing.
    """
    need_pillow()
    from tokenmill._images.families import placeholders_of

    if modality not in ("image", "multiple_image", "video"):
        refuse(f"modality={modality!r}")
    modality = modality.removeprefix("multiple_")
    given = media if mm_embeddings is None else mm_embeddings
    if given is None or (media is not None and mm_embeddings is not None):
        raise ValueError("give either media or mm_embeddings")
    if len(prompts) == 1 and len(given) > 1:
        given = [given]
    if len(given) != len(prompts):
        raise ValueError(f"media has {len(given)} entries for {len(prompts)} prompts")
    folder = find_model(model_dir, None, weights=False)
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(folder, None)
    placeholders = placeholders_of(read_model_json(folder / "config.json"))
    if modality not in placeholders:
        raise ValueError(f"this model takes no {modality}")
    placeholder = spell(tokenizer, placeholders[modality].framed)

    loaded: list[Any] = []
    for question, own in zip(prompts, given, strict=True):
        items = list(own) if isinstance(own, list | tuple) else [own]
        if mm_embeddings is None and modality == "video":
            videos = items if isinstance(items[0], list | tuple) else [items]
            items = [list(map(load_image, _spaced(frames, num_frames))) for frames in videos]
        elif mm_embeddings is None:
            items = list(map(load_image, items))
        parts = [{"type": modality, modality: b""}] * len(items)
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        text = render_chat(
            tokenizer, messages, None, lambda _: placeholder, add_generation_prompt=True
        )
        text.media = None
        key = "multi_modal_data" if mm_embeddings is None else "multi_modal_embeddings"
        loaded.append({"prompt": text, key: {modality: items}})
    return loaded


def _spaced(frames: Sequence[Any], count: int) -> Sequence[Any]:
    if len(frames) <= count:
        return frames
    return [frames[round(at * (len(frames) - 1) / max(count - 1, 1))] for at in range(count)]

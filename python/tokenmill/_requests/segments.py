"""Prompts that are more than tokens: images, ready features, embeddings and prompt tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill._images.layout import Expanded
from tokenmill._images.media import MediaPrompt, by_modality
from tokenmill._options.settings import refuse, say_no_effect
from tokenmill._requests.embeddings import with_embeddings, with_table
from tokenmill._requests.options import CallOptions, RequestOptions
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import check_text
from tokenmill.disaggregated_params import DisaggregatedParams

# Of a prompt's dict.
KEYS = (
    *("multi_modal_data", "multi_modal_embeddings", "multi_modal_uuids", "mm_processor_kwargs"),
    *("prompt_embeds", "prompt_embeds_mask"),
)


def has_any(prompt: Any, call: CallOptions) -> bool:
    if call.prompt_adapter_request is not None or call.disaggregated_params is not None:
        return True
    if isinstance(prompt, Mapping):
        return any(prompt.get(key) is not None for key in KEYS) or bool(
            _in_chat(prompt.get("prompt"))
        )
    return bool(_in_chat(prompt))


def expand(
    prompt: Any, text: str | None, ids: list[int] | None, options: RequestOptions
) -> Expanded:
    """`text` and `ids` are the prompt's."""
    model, params, call = options.model, options.params, options.call
    fields = prompt if isinstance(prompt, Mapping) else {}
    media = _media(fields, text, call.disaggregated_params)
    width, mask = model.media.embedding_width, fields.get("prompt_embeds_mask")
    if (rows := fields.get("prompt_embeds")) is not None:
        if media:
            refuse("prompt_embeds beside images")
        filler = model.tokenizer and (model.tokenizer.bos_token_id or model.tokenizer.pad_token_id)
        expanded = with_embeddings(rows, ids, mask, width, filler or 0)
    elif mask is not None:
        raise ValueError("prompt_embeds_mask needs prompt_embeds")
    elif media:
        given = MediaPrompt(
            (text or "") if ids is None else ids,
            media,
            fields.get("mm_processor_kwargs"),
            params.add_special_tokens,
            call.cache_salt,
        )
        expanded = model.media.expand(given, model.need_tokenizer)
    else:
        if ids is None:
            if not text:
                raise ValueError("the prompt is empty")
            check_text(text)
            tokenizer = model.need_tokenizer("a text prompt")
            [ids] = tokenizer._encode_all([text], params.add_special_tokens)
        expanded = Expanded(ids[-(params.truncate_prompt_tokens or len(ids)) :], [])
    expanded.refuse_cut(params.truncate_prompt_tokens)
    if call.prompt_adapter_request is None:
        return expanded
    return with_table(expanded, call.prompt_adapter_request, width)


def _in_chat(text: Any) -> Mapping[str, Sequence[Any]]:
    return (isinstance(text, ChatPrompt) and text.media) or {}


def _media(fields: Mapping[str, Any], text: str | None, handed: Any) -> dict[str, Sequence[Any]]:
    """By modality. Ready features are dicts, and outrank the images that they were made from."""
    if fields.get("multi_modal_uuids") is not None:
        say_no_effect("multi_modal_uuids, since images are known by their content,")
    media = {**_in_chat(text), **by_modality(fields, "multi_modal_data")}
    ready = by_modality(fields, "multi_modal_embeddings")
    if other := ready.keys() - {"image"}:
        refuse(f"multi_modal_embeddings' {other.pop()}")
    if handed is not None:
        if not isinstance(handed, DisaggregatedParams):
            kind = type(handed).__name__
            raise TypeError(f"disaggregated_params must be a DisaggregatedParams, not {kind}")
        if handed.request_type not in (None, "context_and_generation"):
            refuse(f"disaggregated_params' request_type={handed.request_type!r}")
    if features := (handed and handed.multimodal_embedding_handles) or ready.get("image"):
        media["image"] = [
            one if isinstance(one, Mapping) else {"image_embeds": one} for one in features
        ]
    return media

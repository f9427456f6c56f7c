"""The forms of a prompt, turned into requests."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenmill._options.settings import refuse
from tokenmill._request_output import RequestOutput
from tokenmill._requests import segments
from tokenmill._requests.options import CallOptions, Extras, ModelFacts, RequestOptions
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import Tokenizer, check_text


def make_requests(
    model_of: Callable[[Any], ModelFacts], prompts: list[Any], options: CallOptions, streaming: bool
) -> list[RequestOutput]:
    """Checks and tokenises. An error starts with "request <index>: ", as the core's do.

    `model_of` takes a request's adapter, or None.
    """
    columns = [per_prompt(name, value, len(prompts)) for name, value in options._asdict().items()]
    checked: dict[tuple[Any, ...], RequestOptions] = {}  # once for all the prompts that share them
    requests: list[RequestOutput] = []
    # By tokenizer and add_special_tokens.
    untokenised: dict[tuple[Tokenizer, bool], list[RequestOutput]] = {}
    try:
        for prompt, *own in zip(prompts, *columns, strict=True):
            text, ids = _read_prompt(prompt, segments.KEYS)
            continues = not (isinstance(text, ChatPrompt) and text.opens_reply)
            template = text.template if isinstance(text, ChatPrompt) else None
            if (shared := checked.get(key := (continues, template, *map(id, own)))) is None:
                extras = Extras(continues_prompt=continues, template=template)
                call = CallOptions(*own)
                model = model_of(call.lora_request)
                shared = checked[key] = RequestOptions(model, call, streaming, extras)
            request = RequestOutput(text, ids or [], shared)
            if segments.has_any(prompt, shared.call):
                request._expanded = segments.expand(prompt, text, ids, shared)
                request.prompt_token_ids = request._expanded.ids
            elif text is not None and ids is None:
                how = shared.model.need_tokenizer("a text prompt"), shared.params.add_special_tokens
                check_text(text)
                if not text:
                    raise ValueError("the prompt is empty")
                untokenised.setdefault(how, []).append(request)
            requests.append(request)
    except (ValueError, TypeError, NotImplementedError) as error:
        error.args = (f"request {len(requests)}: {error}",)
        raise
    for (tokenizer, add_special_tokens), group in untokenised.items():
        texts = [request.prompt or "" for request in group]
        encoded = tokenizer._encode_all(texts, add_special_tokens)
        for request, tokens in zip(group, encoded, strict=True):
            request.prompt_token_ids = tokens
    for request in requests:
        if (keep := request._options.params.truncate_prompt_tokens) and not request._expanded:
            del request.prompt_token_ids[:-keep]
    return requests


def split_inputs(inputs: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether a list of them was given."""
    if hasattr(inputs, "tolist"):  # numpy, torch or pandas
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs], False
    items = list(inputs)
    if items and isinstance(items[0], numbers.Number):
        return [items], False
    return items, True


def _read_prompt(prompt: Any, also: Sequence[str] = ()) -> tuple[str | None, list[int] | None]:
    """A prompt's text and a copy of its ids. One is there, unless it has `prompt_embeds`.

    The caller reads the keys in `also`.
    """
    if type(prompt) is list:
        return None, prompt.copy()
    if isinstance(prompt, str):
        return prompt, None
    if not isinstance(prompt, Mapping):
        return None, _token_ids(prompt)
    for key, value in prompt.items():
        if key in ("prompt", "prompt_token_ids", *also) or value is None:
            continue
        if str(key).startswith(("multi_modal", "mm_", "prompt_embeds", "query", "encoder")):
            refuse(f"the prompt's {key}")
        hint = "; use chat() for messages" if key in ("role", "content") else ""
        raise ValueError(f"a prompt dict has 'prompt' or 'prompt_token_ids', not {key!r}{hint}")
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if text is None and ids is None and prompt.get("prompt_embeds") is None:
        raise ValueError("a prompt dict needs 'prompt' or 'prompt_token_ids'")
    return text, None if ids is None else _token_ids(ids)


def _token_ids(value: Any) -> list[int]:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise TypeError(
            f"a prompt is text, a list of token ids or a dict, not {type(value).__name__}"
        )
    return list(ids)


def per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} prompts")
    return value

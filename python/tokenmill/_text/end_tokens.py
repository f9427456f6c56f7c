"""The tokens that end a reply although a checkpoint's configs may not name them."""

import re

from tokenmill._text.template_probes import between_turns
from tokenmill._text.vocabulary import Vocabulary

_HARMONY = ("<|return|>", "<|call|>")
# A model whose turns end with the first token writes the second to wait for a tool's result.
_AFTER_CALLS = {"<turn|>": "<|tool_response>", "<|eot|>": "<|eom|>", "<|eot_id|>": "<|eom_id|>"}


def end_tokens(vocabulary: Vocabulary, template: str | None, names: dict[str, str]) -> list[int]:
    """For a prompt from this chat template, or from none. `names` has tokens such as eos_token."""
    added = vocabulary.added
    if all(text in added for text in _HARMONY):
        return [added[text] for text in _HARMONY]  # Its <|end|> only parts a reply's messages.
    between = between_turns(template, names) if template else ""
    end = max(filter(between.startswith, added), key=len, default="")
    if not (end and (added[end] in vocabulary.special_ids or re.fullmatch(r"<\|.+\|>", end))):
        return []
    if (eos := names.get("eos_token")) and eos in between:
        end = eos  # What comes before it closes only a part of the reply.
    return [added[text] for text in (end, _AFTER_CALLS.get(end, "")) if text in added]

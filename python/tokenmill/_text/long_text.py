"""Tokenising a long text in windows. In one piece it takes hundreds of bytes for each character."""

from tokenmill._text.vocabulary import Encoder

WINDOW = 2**17  # characters
_OVERLAP = 2**12
_MOST_WINDOWS = 4  # in one piece, where no join is found
_LONGEST_PERIOD = 256  # characters, of the tokens in a run such as "aaaa…"


def encode_in_windows(encode: Encoder, text: str) -> list[int]:
    """A cut changes the tokens near it, so windows overlap and are joined where both agree."""
    ids: list[int] = []
    # For each window: its start, its first tokens that `ids` accounts for, and the length of `ids`.
    joins: list[tuple[int, list[int], int]] = [(0, [], 0)]
    end = WINDOW
    while True:
        start, head, length = joins[-1]
        if min(end, len(text)) - start > _MOST_WINDOWS * WINDOW:
            raise ValueError(
                f"the text is too long for the tokenizer, with no place to cut it after {start}"
            )
        window = encode(text[start:end])
        if window[: len(head)] != head:  # What follows has changed them: the last window grows.
            joins.pop()
            continue
        del ids[length:]
        if end >= len(text):
            ids += window[len(head) :]
            return ids
        restart, next_head, shared = _overlap(encode, text, end, window[len(head) :])
        if shared:
            ids += window[len(head) : -shared]
            joins.append((restart, next_head, len(ids)))
        end += WINDOW


def _overlap(encode: Encoder, text: str, end: int, window: list[int]) -> tuple[int, list[int], int]:
    """A start from which the text up to `end` finishes with the same tokens as `window`.

    Also the first half of those from that start, and the number in the second, or 0 for no start.
    """
    for start in range(end - _OVERLAP, end - _OVERLAP - _LONGEST_PERIOD, -1):
        tokens = encode(text[start:end])
        if (shared := len(tokens) // 2) == 0:
            break
        if tokens[-shared:] == window[-shared:]:
            return start, tokens[:-shared], shared
    return end, [], 0

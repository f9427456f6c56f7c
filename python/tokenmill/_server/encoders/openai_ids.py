"""OpenAI's token ids, in which LangChain sends its texts by default."""

import tiktoken

from tokenmill._server.errors import invalid

_NAME = "cl100k_base"  # of OpenAI's embedding models, and LangChain's choice for any other name
_SIZE = 100_277
_CONTINUATIONS = range(94, 124)  # bytes of UTF-8 with which no text can begin


def frame_no_text(before: list[int], after: list[int]) -> bool:
    """Whether no text has these ends. Llama 2's <s>, for one, is OpenAI's quotation mark."""
    begins_no_text = bool(before) and before[0] in _CONTINUATIONS
    return begins_no_text or any(token >= _SIZE for token in before + after)


def load_vocabulary() -> None:
    """tiktoken downloads it once, and keeps it."""
    try:
        tiktoken.get_encoding(_NAME)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--openai-token-ids needs tiktoken's {_NAME}, which could not be downloaded "
            f"({type(error).__name__}): set TIKTOKEN_CACHE_DIR to a copy of tiktoken's cache"
        ) from None


def text_of(ids: list[int]) -> str:
    try:
        return tiktoken.get_encoding(_NAME).decode(ids)
    except (KeyError, OverflowError):
        raise invalid("input", f"has a token id that OpenAI's {_NAME} lacks") from None

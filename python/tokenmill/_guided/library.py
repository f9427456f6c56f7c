"""llguidance's C interface, which its Python module exports too. Calls release the GIL."""

import ctypes
import functools
import re
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

from tokenmill import _core

SPECIAL = b"\xff"  # begins a token that no text matches
# Sets of tokens that a mask takes whole where it can. llguidance's own have fewer lengths, which
# leaves most of the vocabulary to be walked near the end of a string with a maxLength.
_SLICES = [
    rb"[\x20\x0A\x0D\x09]+",
    *(rb'[^"\\\x00-\x1F\x7F]{1,%d}' % length for length in (3, 5, 7, 10, 16, 30)),
    rb'[^"\\\x00-\x1F\x7F]+',
]
_WORDING = {
    "NoExtensionBias": "nothing matches",
    r"oneOf constraints are not supported\..*anyOf": "oneOf needs branches that differ in their "
    "type or in a constant; use anyOf",
    r"Failed to generate regex for \w+ range": "minimum and maximum cannot be enforced",
}


class _TokenizerInit(ctypes.Structure):
    """LlgTokenizerInitV2."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", ctypes.POINTER(c_uint32)),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", ctypes.POINTER(c_char_p)),
        ("tok_eos_extra", ctypes.POINTER(c_uint32)),
        ("tok_eos_extra_count", c_uint32),
    )


class _MatcherInit(ctypes.Structure):
    """LlgConstraintInit, with its LlgParserLimits in line."""

    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
        ("room_for_later_limits", c_uint64 * 32),
    )


_SIGNATURES = {
    "llg_new_tokenizer_v2": (c_void_p, [c_void_p, c_char_p, c_size_t]),
    "llg_free_tokenizer": (None, [c_void_p]),
    "llg_constraint_init_set_defaults": (None, [c_void_p, c_void_p]),
    "llg_new_matcher": (c_void_p, [c_void_p, c_char_p, c_char_p]),
    "llg_matcher_compute_mask": (ctypes.c_int32, [c_void_p]),
    "llg_matcher_get_error": (c_char_p, [c_void_p]),
}


@functools.cache
def load() -> ctypes.CDLL:
    try:
        from llguidance import _lib

        library = ctypes.CDLL(_lib.__file__)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"guided decoding needs llguidance: pip install 'tokenmill[guided]' ({error})"
        ) from None
    return library


def new_vocabulary(tokens: Sequence[bytes], end_tokens: Sequence[int]) -> int:
    first, *others = end_tokens
    init = _TokenizerInit(
        struct_size=ctypes.sizeof(_TokenizerInit),
        vocab_size=len(tokens),
        tok_eos=first,
        token_lens=(c_uint32 * len(tokens))(*map(len, tokens)),
        token_bytes=b"".join(tokens),
        # Masks then allow every tokenisation of a text, and need no call back into Python.
        use_approximate_greedy_tokenize_fn=True,
        slices=(c_char_p * (len(_SLICES) + 1))(*_SLICES),
        tok_eos_extra=(c_uint32 * len(others))(*others),
        tok_eos_extra_count=len(others),
    )
    error = ctypes.create_string_buffer(500)
    vocabulary: int | None = load().llg_new_tokenizer_v2(ctypes.byref(init), error, len(error))
    if vocabulary is None:
        reason = error.value.decode(errors="replace")
        raise ValueError(f"guided decoding cannot use this tokenizer: {reason}")
    return vocabulary


def new_grammar(vocabulary: int, source: str) -> _core.Grammar:
    calls, init = load(), _MatcherInit()
    calls.llg_constraint_init_set_defaults(ctypes.byref(init), vocabulary)
    init.log_stderr_level, init.verbose_errors = 0, False
    matcher = calls.llg_new_matcher(ctypes.byref(init), b"llguidance", source.encode())
    grammar = _core.Grammar(calls._handle, matcher)
    calls.llg_matcher_compute_mask(matcher)  # Some faults show only here.
    if error := calls.llg_matcher_get_error(matcher):
        reason = " ".join(error.decode(errors="replace")[:500].partition("<backtrace>")[0].split())
        reason = reason.removesuffix(" <non-verbose/>")
        for theirs, ours in _WORDING.items():
            reason = re.sub(theirs, ours, reason)
        raise ValueError(f"the grammar or schema cannot be used: {reason}")
    return grammar

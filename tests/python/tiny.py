"""A tiny Llama without weights, its tokenizers, and processors that script what it says."""

import json
import threading

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from tokenizers.normalizers import Prepend, Replace, Sequence

from tokenmill import SamplingParams

BOS, EOS, END_OF_TURN, THINK, END_THINK = range(5)
VOCAB = 333  # more than either tokenizer has, as in many real models
MAX_SEQ_LEN = 2048
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "[{{ message.role }}]{{ message.content | trim }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_act": "silu",
    "vocab_size": VOCAB,
    "max_position_embeddings": MAX_SEQ_LEN,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": EOS,
}
_ADDED = ["<s>", "</s>", "<|eot|>", "<think>", "</think>"]
_WORDS = ["red", " apple", " pie"]


def _finish(symbols, words, **options):
    """Each word becomes a token, and so does each of its beginnings."""
    vocab = {symbol: index for index, symbol in enumerate(_ADDED + symbols)}
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    for left, right in merges:
        vocab.setdefault(left + right, len(vocab))
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.add_special_tokens(_ADDED[:THINK])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _ADDED[THINK:]])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def byte_level_tokenizer():
    """Llama 3's kind. One token is "x" and the first byte of a longer character."""
    words = [word.replace(" ", "Ġ") for word in _WORDS] + ["xé"]
    tokenizer = _finish(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback_tokenizer():
    """Llama 2's kind: a mark for spaces, and byte tokens for what the vocabulary lacks."""
    symbols = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abcdefghijklmnopqrstuvwxyz")
    tokenizer = _finish(symbols, [word.replace(" ", "▁") for word in _WORDS], byte_fallback=True)
    tokenizer.normalizer = Sequence([Prepend("▁"), Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def write_model(folder, tokenizer=None, **files):
    """`files` add keys to the JSON file of that name, such as config={"eos_token_id": 7}."""
    contents = {
        "config": CONFIG,
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": TEMPLATE,
        },
    }
    folder.mkdir(exist_ok=True)
    for name in contents | files:
        merged = contents.get(name, {}) | files.get(name, {})
        (folder / f"{name}.json").write_text(json.dumps(merged))
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(5, VOCAB, length).tolist()


def exactly(count, **settings):
    """Settings that generate `count` tokens."""
    return SamplingParams(max_tokens=count, ignore_eos=True, **settings)


def say(prompt, tokens):
    """A processor that forces `tokens` after `prompt`, and then the end token."""

    def force(req_id, logits, token_ids, stream_ptr, client_id):
        position = len(token_ids[0]) - len(prompt)
        logits[...] = -np.inf
        logits[..., tokens[position] if position < len(tokens) else EOS] = 0

    return force


def fix_logits(values):
    """A processor that gives tokens these logits, and bans all others."""

    def fix(req_id, logits, token_ids, stream_ptr, client_id):
        logits[...] = -np.inf
        logits[..., list(values)] = list(values.values())

    return fix


class Gate:
    """A processor that holds the engine's thread, after `free` calls, until the block ends."""

    def __init__(self, free=0):
        self.free = free
        self.reached = threading.Event()
        self._opened = threading.Event()

    def __call__(self, *arguments):
        self.free -= 1
        if self.free < 0:
            self.reached.set()
            self._opened.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._opened.set()

"""How each family of models marks its reasoning."""

import re
from typing import NamedTuple


class Thinking(NamedTuple):
    """How a reply can begin with reasoning."""

    open: str
    close: str
    has_begun: bool = False  # Otherwise the reply reasons only if it opens the block itself.
    reopens: bool = False  # The model may open a block even after the prompt has closed one.
    around_answer: tuple[str, str] | None = None
    to_answer: str = ""  # After `close`, this leaves the model no way to reason on.

    @property
    def tags(self) -> list[str]:
        """Any of these may be a special token."""
        markup = "".join((self.open, self.close, *(self.around_answer or ())))
        return re.findall(r"<[^<>]+>|\[[^][]+\]", markup)


THINK = Thinking("<think>", "</think>")
MISTRAL = Thinking("[THINK]", "[/THINK]")
HARMONY = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    reopens=True,
    to_answer="<|start|>assistant<|channel|>final<|message|>",
)
HARMONY_EFFORTS = ("low", "medium", "high")
_GEMMA = Thinking("<|channel>thought", "<channel|>", reopens=True)
_HY_V3 = Thinking("<think:opensource>", "</think:opensource>")
_SEED = Thinking("<seed:think>", "</seed:think>")
_GRANITE_3_2 = Thinking("Here is my thought process:", "Here is my response:")
_GRANITE_3_3 = THINK._replace(around_answer=("<response>", "</response>"))

# By the names that vLLM and TensorRT-LLM use. The command line takes "_" and "-" for each other.
REASONING_PARSERS = {
    **dict.fromkeys(
        ["deepseek-r1", "minimax_m2", "minimax_m2_append_think", "qwen3_5"],
        THINK._replace(has_begun=True),
    ),
    **dict.fromkeys(["qwen3", "glm45", "glm47", "kimi_k2", "kimi_k25", "olmo3"], THINK),
    **dict.fromkeys(["granite_thinking_parser", "nano-v3", "nemotron_v3"], THINK),
    **dict.fromkeys(["deepseek_v3", "hy_v3", "mimo", "poolside_v1"], THINK),
    "gemma4": _GEMMA,
    "granite": _GRANITE_3_2,
    "mistral": MISTRAL,
    "openai_gptoss": HARMONY,
    "seed_oss": _SEED,
}
# A name also stands for the tags of its family's later models, if the template has those.
_LATER = {"granite": _GRANITE_3_3, "hy_v3": _HY_V3}

# What the chat template holds, for the families whose reasoning is parsed without being asked.
_SIGNS = [
    (HARMONY, ("<|channel|>", "<|message|>")),
    (_GEMMA, ("<|channel>", "<channel|>")),
    (MISTRAL, ("[THINK]",)),
    (_HY_V3, ("<think", ":opensource")),
    (_SEED, ("<seed:think>",)),
    (_GRANITE_3_2, (_GRANITE_3_2.open,)),
    (_GRANITE_3_3, ("<think>", "<response></response>")),
    (THINK, ("</think>", "<minimax:tool_call>")),
    (THINK, ("</think>", "<|im_middle|>")),  # Kimi
    (THINK, ("</think>", "List of tools: ")),  # LFM
    (THINK, ("</think>", "SmolLM")),
    (THINK, ("<think>", "[SYSTEM_PROMPT]")),  # the first Magistral
    (THINK, ("<think>", "<functions>", "<|im_start|>")),  # OLMo
    (THINK, ("<think>", "<|im_sep|>")),  # Phi-4-reasoning
    (THINK, ("Phi, an AI math expert",)),  # Phi-4-mini-reasoning
]


def choose_thinking(name: str | None, template: str) -> Thinking | None:
    """The named format, or the template's. "auto" also takes any template that has <think>."""
    fitting = (one for one, signs in _SIGNS if all(sign in template for sign in signs))
    suggested = next(fitting, THINK if name == "auto" and "think>" in template else None)
    if name in (None, "auto") or (suggested and suggested is _LATER.get(str(name))):
        return suggested
    return None if name == "none" else REASONING_PARSERS[str(name)]


def thinking_after(prompt: str, usual: Thinking) -> Thinking | None:
    """A template can open the block itself, or close it to turn thinking off."""
    end = prompt.rstrip()
    if end.endswith(usual.close) and not usual.reopens:
        return None
    return usual._replace(has_begun=True) if end.endswith(usual.open) else usual


def thinking_within(continued: str, usual: Thinking) -> Thinking | None:
    """For a reply that goes on from the text `continued`."""
    is_open = usual.open in continued and usual.close not in continued
    return usual._replace(has_begun=True) if is_open else None

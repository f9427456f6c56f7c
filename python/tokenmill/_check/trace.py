"""One request through the engine, with the residual after each layer."""

import itertools
import random
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill import LLM, SamplingParams

DECODED = 32  # positions
_PASSAGE = """The harbour at Kessock freezes perhaps one winter in ten. In 1947 the ice held for \
six weeks, and the ferryman, who had nothing to carry, taught himself algebra from a borrowed book.

"What is x if 3x + 7 = 22?" his daughter asked. "Five," he said, "and don't tell your mother."

def mean(values):
    return sum(values) / len(values)  # fails on an empty list

Le soir, le vent tombe et l'on entend les cloches de l'autre rive. Am Morgen war das Eis fort. \
港口的冰在春天融化了。 Tide tables give heights in metres: 4.1 at 06:52, 0.8 at 13:10 and 3.9 at \
19:24. Why do two tides come each day, when the Moon passes only once? The ocean bulges on both \
sides of the Earth, because gravity weakens with distance.

"""


class RecordingLLM(LLM):
    _extra_config: ClassVar[dict[str, Any]] = {"record_layers": True}


@dataclass
class Trace:
    tokens: list[int]  # all that ran: the prompt, and then those that were decoded
    prompt_length: int
    residuals: bytearray  # [tokens, layers + 1, hidden] in `info["dtype"]`, over `residual_scale`
    logits: Any  # float32 [rows, vocab], after the last tokens
    info: dict[str, Any]


def make_prompt(llm: LLM, text: str | None, length: int) -> list[int]:
    """The text, repeated or cut to this length. Without a tokenizer, seeded random ids."""
    if text is None and llm.tokenizer is None:
        return random.Random(0).choices(range(llm.info["vocab_size"]), k=length)
    tokenizer = llm._model.need_tokenizer("--prompt")
    again = tokenizer.encode(text or _PASSAGE, add_special_tokens=False)
    tokens = itertools.chain(tokenizer.encode(text or _PASSAGE), itertools.cycle(again))
    return list(itertools.islice(tokens, length))


def record(llm: LLM, prompt: list[int]) -> Trace:
    params = SamplingParams(
        max_tokens=DECODED + 1,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        return_generation_logits=True,
        # A model that repeats one token would show one path through its layers again and again.
        frequency_penalty=2,
    )
    [choice] = llm.generate([prompt], params, use_tqdm=False)[0].outputs
    return Trace(
        tokens=prompt + choice.token_ids[:-1],
        prompt_length=len(prompt),
        residuals=bytearray().join(choice._layer_outputs),
        logits=choice.generation_logits,
        info=llm.info,
    )

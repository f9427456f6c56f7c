"""Qwen3-Reranker: a causal LM that answers a fixed question with "yes" or "no"."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SCORE_TOKENS = ["yes", "no"]
OPENING = "<|im_start|>system\nJudge whether the Document meets the requirements"
# The prompt of its model card, with the roles that sentence-transformers and vLLM give a pair.
TEMPLATE = (
    f"{OPENING} based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}"
    "{% else %}Given a web search query, retrieve relevant passages that answer the query"
    "{% endif %}{{ '\\n' }}<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def is_named(folder: Path, config: Mapping[str, Any]) -> bool:
    """Only its name tells a copy without sentence-transformers' files from a chat model."""
    folder = folder.absolute()
    name = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    return config.get("model_type") == "qwen3" and bool(re.search("(?i)qwen3.reranker", name))

"""The arguments of `LLM`, where TensorRT-LLM has them."""

from tokenmill._options.llm_args import *  # noqa: F403
from tokenmill._options.llm_args import __all__ as __all__

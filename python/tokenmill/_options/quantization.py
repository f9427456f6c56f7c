"""The argument `quantization`. "fp8" quantises while loading; vLLM's other names only assert."""

from pathlib import Path
from typing import Any

from tokenmill._files import read_model_json
from tokenmill._options.llm_args import LlmArgs

# Where a quantiser writes its settings if config.json has none.
_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def core_quantization(args: LlmArgs, folder: Path) -> str | None:
    """Raises if it names a method that the checkpoint does not have."""
    name = args.quantization
    if name is None or name == "fp8":
        return name
    method = _stated_method(folder, args.model_kwargs or {})
    if method not in (("awq", "gptq") if name == "moe_wna16" else (name.partition("_")[0],)):
        state = f"quantised with {method}" if method else "not quantised"
        raise ValueError(
            f"quantization is {name!r}, and {args.model} is {state}. Leave the argument out: a "
            "checkpoint's own format is always used, and only 'fp8' quantises while loading"
        )
    return None


def require_fp8_used(args: LlmArgs, info: dict[str, Any]) -> None:
    if args.quantization == "fp8" and "fp8" not in info["quantization"]:
        raise ValueError(
            f"quantization is 'fp8', and {args.model} has no layer left to quantise: leave it out"
        )


def _stated_method(folder: Path, overrides: dict[str, Any]) -> str | None:
    config: dict[str, Any] = {}
    for settings in (read_model_json(folder / "config.json"), overrides):
        inner = settings.get("text_config")
        config |= settings | (inner if isinstance(inner, dict) else {})
    scheme = config.get("quantization_config") or config.get("compression_config")
    if isinstance(scheme, dict):
        return str(scheme.get("quant_method") or "modelopt")
    return next((method for file, method in _FILES.items() if (folder / file).exists()), None)

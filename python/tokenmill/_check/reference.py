"""transformers' side of a check. Outside this folder, nothing in the package imports torch."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenmill._check.replay import TOWER, Replay
from tokenmill._check.stored import dequantised, has_fp8, needs_dequantising, stored_type
from tokenmill._check.trace import Trace
from tokenmill._check.verdict import Errors
from tokenmill._files import read_model_json, user_path
from tokenmill.errors import CheckpointError

VERSION: str = transformers.__version__
# In FP32 the order of sums and the last bit of RoPE's frequencies outweigh the type's rounding,
# and transformers against itself shows neither. So FP32 is held to this share of BF16's rounding.
_FP32_SHARE = 1 / 64


@contextlib.contextmanager
def _blaming_transformers(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Model code raises anything.
        reason = " ".join(str(error).split())[:400]
        raise CheckpointError(
            f"transformers {VERSION} cannot {action}: {type(error).__name__}: {reason}"
        ) from error


class Reference:
    """`source` is what the user named. `folder` is its copy, without a Hub model's code."""

    def __init__(
        self, source: str, folder: Path, overrides: dict[str, Any], trust_remote_code: bool
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._folder = folder
        self._source: dict[str, Any] = {
            "pretrained_model_name_or_path": str(folder),
            "trust_remote_code": trust_remote_code,
        }
        if trust_remote_code and not user_path(source).is_dir():
            self._source |= {"pretrained_model_name_or_path": source, "revision": folder.name}
        stated = read_model_json(folder / "config.json")
        kind = str(stated.get("model_type"))
        if kind not in transformers.CONFIG_MAPPING and not trust_remote_code:
            has_code = "auto_map" in stated
            advice = "--trust-remote-code runs the checkpoint's own code" if has_code else ""
            raise CheckpointError(
                f"transformers {VERSION} does not know the model type {kind!r}, so there is "
                f"nothing to compare with; {advice or 'a later release may know it'}"
            )
        with _blaming_transformers("read the config"):
            self._config = transformers.AutoConfig.from_pretrained(**self._source)
            if overrides:
                self._config = type(self._config).from_dict(_overridden(stated, overrides))

    def size(self, *keys: str) -> int:
        """The least of these that the text model's config has, or 0."""
        config = self._config.get_text_config()
        values = (getattr(config, key, None) for key in keys)
        return min((value for value in values if type(value) is int and value > 0), default=0)

    def short_context(self) -> int:
        """The longest sequence that gets LongRoPE's short factors, or 0 without LongRoPE."""
        rope = getattr(self._config.get_text_config(), "rope_scaling", None) or {}
        key = "original_max_position_embeddings"
        return (self.size(key) or int(rope.get(key, 0))) if "long_factor" in rope else 0

    def errors(self, trace: Trace) -> list[Errors]:
        """Of the embedding, each layer and the head."""
        info = trace.info
        dtype = getattr(torch, info["dtype"])
        converts = dtype == torch.float32 or needs_dequantising(self._folder)
        stored = dtype if converts else stored_type(self._folder)
        with _blaming_transformers("load the model"):
            model = self._load(stored)
        on_gpu = info["device"] == "cuda" and torch.cuda.is_available()
        replay = Replay(model, trace, stored, torch.device("cuda" if on_gpu else "cpu"))
        widened = info["device"] == "cpu" and has_fp8(self._folder)
        fp8 = ("fp8" in info["quantization"] and not widened) or info["kv_cache_dtype"] == "fp8"
        share = _FP32_SHARE if dtype == torch.float32 and not fp8 else 1
        with _blaming_transformers("run the model"), torch.no_grad():
            exact = replay.run(torch.float32)
            rounded = replay.run(torch.bfloat16 if dtype == torch.float32 else dtype, fp8)
        names = ["the embedding", *(f"layer {i}" for i in range(info["layers"])), "the head"]
        # A part that only copies, such as an embedding, may still be rounded once.
        least = torch.finfo(torch.bfloat16 if dtype == torch.float32 else dtype).eps / 8
        errors = []
        for index, name in enumerate(names):
            rounding = _distance(rounded[index], exact[index])
            if not rounding.isfinite().all():
                raise CheckpointError(f"transformers' own result for {name} is not finite")
            ours = _distance(replay.ours(index), exact[index])
            errors.append(Errors(name, ours.numpy(), share * rounding.clamp(min=least).numpy()))
        return errors

    def _load(self, dtype: torch.dtype) -> Any:
        kind = transformers.AutoModelForCausalLM
        if type(self._config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
            type(self._config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        ):
            kind = transformers.AutoModelForImageTextToText
        source = self._source
        if needs_dequantising(self._folder):
            for config in (self._config, self._config.get_text_config()):
                vars(config).pop("quantization_config", None)
            with torch.device("meta"):  # Only a model's own class takes tensors without a folder.
                trusted = source["trust_remote_code"]
                empty = kind.from_config(self._config, trust_remote_code=trusted)
            conv1d = any(isinstance(module, transformers.Conv1D) for module in empty.modules())
            kind, tensors = type(empty), dequantised(self._folder, dtype, conv1d)
            source = {"pretrained_model_name_or_path": None, "state_dict": tensors}
        elif isinstance(scheme := getattr(self._config, "quantization_config", None), dict):
            scheme |= {"dequantize": True}
        # Only the plain implementations have every option, such as soft caps and sinks.
        model, report = kind.from_pretrained(
            **source,
            config=self._config,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            weights_only=True,
            output_loading_info=True,
        )
        if missing := sorted(key for key in report["missing_keys"] if not TOWER.search(key)):
            raise CheckpointError(
                f"transformers finds no {missing[0]} in the checkpoint, and would make one up"
            )
        if scales := sorted(key for key in report["unexpected_keys"] if "weight_scale" in key):
            raise CheckpointError(f"transformers ignores {scales[0]}: it cannot read this format")
        return model.eval()


def _overridden(stated: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As `model_kwargs` acts: on the text model, wherever its keys are."""
    overrides = copy.deepcopy(overrides)
    overrides |= overrides.pop("text_config", {})
    if isinstance(text := stated.get("text_config"), dict):
        return stated | {"text_config": _overridden(text, overrides)}
    ropes = ("rope_scaling", "rope_parameters")
    rope: dict[str, Any] = next((stated[key] for key in ropes if stated.get(key)), {})
    shared = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if any(key in overrides for key in ropes):
        return {key: it for key, it in stated.items() if key not in ropes} | shared | overrides
    rope |= {key: overrides[key] for key in shared if key in overrides}
    return stated | overrides


def _distance(values: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return (values.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-20)

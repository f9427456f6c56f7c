"""transformers' side of a check. Nothing else in the package imports torch.

Each of its layers is given the engine's input to that layer, so an error does not spread and the
first layer that differs is at fault. The model stays in CPU memory, and one layer at a time goes
to the device in the type that a pass needs.
"""

import collections
import contextlib
import copy
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from tokenmill._check.trace import Trace
from tokenmill._check.verdict import Errors
from tokenmill._files import read_model_json
from tokenmill.errors import CheckpointError

VERSION: str = transformers.__version__
_TOWER = re.compile("vision|visual|audio|multi_modal")
# In FP32 the order of sums and the last bit of RoPE's frequencies outweigh the type's rounding,
# and transformers against itself shows neither. So FP32 is held to this share of BF16's rounding.
_FP32_SHARE = 1 / 64
_FP8_LARGEST = 448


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
        if trust_remote_code and not Path(source).expanduser().is_dir():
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

    def errors(self, trace: Trace) -> list[Errors]:
        """Of the embedding, each layer and the head."""
        info = trace.info
        dtype = getattr(torch, info["dtype"])
        stored = torch.float32 if dtype == torch.float32 else _stored_type(self._folder)
        with _blaming_transformers("load the model"):
            model = self._load(stored)
        on_gpu = info["device"] == "cuda" and torch.cuda.is_available()
        replay = _Replay(model, trace, stored, torch.device("cuda" if on_gpu else "cpu"))
        fp8 = "fp8" in info["quantization"] or info["kv_cache_dtype"] == "fp8"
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
        if isinstance(scheme := getattr(self._config, "quantization_config", None), dict):
            scheme |= {"dequantize": True, "run_compressed": False}
        # Only the plain implementations have every option, such as soft caps and sinks.
        model, report = kind.from_pretrained(
            **self._source,
            config=self._config,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            weights_only=True,
            output_loading_info=True,
        )
        if missing := sorted(key for key in report["missing_keys"] if not _TOWER.search(key)):
            raise CheckpointError(
                f"transformers finds no {missing[0]} in the checkpoint, and would make one up"
            )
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


def _stored_type(folder: Path) -> torch.dtype:
    """That of most tensors, which a config may misstate."""
    counts: collections.Counter[str] = collections.Counter()
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            counts.update(tensors.get_slice(name).get_dtype() for name in tensors.keys())  # noqa: SIM118
    if not counts["BF16"] and not counts["F16"]:
        return torch.float32
    return torch.float16 if counts["F16"] > counts["BF16"] else torch.bfloat16


def _distance(values: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return (values.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-20)


def _through_fp8(values: torch.Tensor) -> torch.Tensor:
    """With a scale for each row."""
    scales = values.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / _FP8_LARGEST
    return ((values / scales).to(torch.float8_e4m3fn).float() * scales).to(values.dtype)


def _find_layers(model: Any) -> Any:
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not _TOWER.search(name)
    ]
    return max(lists, key=lambda one: sum(part.numel() for part in one.parameters()), default=[])


class _Replay:
    """Runs the trace's tokens through a model, with the engine's residual between its layers."""

    def __init__(self, model: Any, trace: Trace, stored: torch.dtype, device: torch.device) -> None:
        self._model, self._trace, self._stored, self._device = model, trace, stored, device
        self._layers = _find_layers(model)
        count = trace.info["layers"]
        if len(self._layers) != count:
            raise CheckpointError(
                f"tokenmill has {count} layers and transformers {len(self._layers)}"
            )
        values = torch.frombuffer(trace.residuals, dtype=getattr(torch, trace.info["dtype"]))
        self._residuals = values.view(len(trace.tokens), count + 1, -1)

    def ours(self, index: int) -> torch.Tensor:
        """The engine's result for a part, in the form of `run`'s."""
        if index > len(self._layers):
            logits = torch.tensor(self._trace.logits)
            return logits - logits.mean(-1, keepdim=True)
        return self._residuals[:, index].float() * self._trace.info["residual_scale"]

    def run(self, dtype: torch.dtype, fp8: bool = False) -> list[torch.Tensor]:
        """On the CPU: the first layer's input, each layer's output, and the centred logits."""
        results: list[torch.Tensor] = []
        rows = len(self._trace.logits)

        def exchange(theirs: torch.Tensor) -> torch.Tensor:
            ours = self.ours(len(results))
            results.append(theirs.reshape(ours.shape).to("cpu", copy=True))
            return ours.to(theirs).reshape(theirs.shape)

        def before(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            layer_moved.enter_context(self._moved(layer.modules(), dtype, fp8))
            if results:
                return None
            if args:
                return (exchange(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": exchange(kwargs["hidden_states"])}

        def after(_layer: Any, _args: Any, output: Any) -> Any:
            layer_moved.close()
            if isinstance(output, torch.Tensor):
                return exchange(output)
            return (exchange(output[0]), *output[1:])

        inside = set(self._layers.modules())
        outside = [module for module in self._model.modules() if module not in inside]
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as layer_moved:
            stack.enter_context(self._moved(outside, dtype, fp8=False))
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(after))
            if (head := self._model.get_output_embeddings()) is not None:
                stack.enter_context(
                    head.register_forward_pre_hook(lambda _, args: args[0][..., -rows:, :])
                )
            tokens = torch.tensor([self._trace.tokens], device=self._device)
            logits = self._model(input_ids=tokens, use_cache=False).logits[0, -rows:].float().cpu()
        return [*results, logits - logits.mean(-1, keepdim=True)]

    @contextlib.contextmanager
    def _moved(self, modules: Iterable[Any], dtype: torch.dtype, fp8: bool) -> Iterator[None]:
        """Meanwhile their tensors are on the device in this type, and matrices rounded to FP8."""
        modules = list(modules)
        parameters = {one for module in modules for one in module.parameters(recurse=False)}
        buffers = {one for module in modules for one in module.buffers(recurse=False)}
        with contextlib.ExitStack() as stack:
            for tensor in parameters | buffers:
                stack.callback(setattr, tensor, "data", tensor.data)
                # FP32 buffers, such as RoPE's frequencies, stay so in every type.
                kept = tensor in buffers and tensor.dtype == torch.float32
                converts = tensor.dtype == self._stored and not kept
                values = tensor.data.to(self._device).to(dtype if converts else tensor.dtype)
                tensor.data = (
                    _through_fp8(values) if fp8 and converts and values.ndim > 1 else values
                )
            for module in modules if fp8 else ():
                if isinstance(module, torch.nn.Linear | transformers.Conv1D):
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda _, args: _through_fp8(args[0]))
                    )
            yield

"""Runs a trace through a model of transformers.

Each of its layers is given the engine's input to that layer, so an error does not spread and the
first layer that differs is at fault. The model stays in CPU memory, and one layer at a time goes
to the device in the type that a pass needs.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from tokenmill._check.trace import Trace
from tokenmill.errors import CheckpointError

TOWER = re.compile("vision|visual|audio|multi_modal")
# Short of FP8's 448, so that weights which were FP8 already are rounded too. In experts, whose
# inputs no hook reaches, that stands for the rounding of those.
_FP8_LARGEST = 400


def _through_fp8(values: torch.Tensor) -> torch.Tensor:
    """With a scale for each row."""
    scales = values.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / _FP8_LARGEST
    return ((values / scales).to(torch.float8_e4m3fn).float() * scales).to(values.dtype)


def _find_layers(model: Any) -> Any:
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not TOWER.search(name)
    ]
    return max(lists, key=lambda one: sum(part.numel() for part in one.parameters()), default=[])


class Replay:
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
                # FP32 buffers, such as RoPE's frequencies, stay so in every type. Masks do not.
                is_mask = tensor in buffers and tensor.ndim > 2 and tensor.is_floating_point()
                kept = tensor in buffers and tensor.dtype == torch.float32
                converts = is_mask or (tensor.dtype == self._stored and not kept)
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

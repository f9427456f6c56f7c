"""The `MultimodalEncoder` class."""

from __future__ import annotations

import os
import struct
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill import _core
from tokenmill._files import fetch_weights, find_model, lacks_weights
from tokenmill._images.layout import Run
from tokenmill._images.media import Media, by_modality
from tokenmill._options.engine_config import engine_config
from tokenmill._options.llm_args import LlmArgs
from tokenmill._options.settings import refuse
from tokenmill._requests.progress import progress_bar
from tokenmill._requests.prompts import split_inputs
from tokenmill.disaggregated_params import DisaggregatedParams
from tokenmill.errors import EngineStoppedError

__all__ = ["MultimodalEncoder", "MultimodalEncoderOutput"]


@dataclass(frozen=True)
class MultimodalEncoderOutput:
    prompt: str | None
    disaggregated_params: DisaggregatedParams  # for `LLM.generate`


class MultimodalEncoder:
    """A model's vision tower alone. It takes `LLM`'s arguments, and any thread may use it."""

    def __init__(self, model: str | os.PathLike[str], **kwargs: Any) -> None:
        self.args = args = LlmArgs._from_mapping({"model": model, **kwargs})
        if args.tensor_parallel_size * args.pipeline_parallel_size > 1:
            refuse("a MultimodalEncoder on several ranks")
        folder = find_model(args.model, args.revision, weights=False)
        if args.load_format != "dummy" and lacks_weights(args.model, folder):
            fetch_weights(args.model, folder)
        tower = _core.ImageEncoder(engine_config(args, folder, None))
        self._tower: _core.ImageEncoder | None = tower
        self._lock = threading.Lock()
        self._media = Media(folder, args, {"tower": tower.info(), "max_seq_len": sys.maxsize})
        self._media.check_settings()

    def generate(self, inputs: Any | Sequence[Any], use_tqdm: bool = True) -> Any:
        """One output for one prompt, or a list for a list. Only the prompts' images are read."""
        prompts, is_list = split_inputs(inputs)
        outputs = []
        with progress_bar("Encoding", len(prompts), show=use_tqdm) as count:
            for index, prompt in enumerate(prompts):
                try:
                    outputs.append(self._encode_prompt(prompt))
                except ValueError as error:
                    error.args = (f"prompt {index}: " * is_list + str(error),)
                    raise
                count()
        return outputs if is_list else outputs[0]

    def shutdown(self) -> None:
        with self._lock:
            self._tower = None

    def __enter__(self) -> MultimodalEncoder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _encode_prompt(self, prompt: Any) -> MultimodalEncoderOutput:
        fields = prompt if isinstance(prompt, Mapping) else {}
        if not (data := by_modality(fields, "multi_modal_data")):
            raise ValueError("the prompt has no multi_modal_data")
        if other := data.keys() - {"image"}:
            refuse(f"a MultimodalEncoder's {other.pop()}")
        processor = self._media.processor("image", fields.get("mm_processor_kwargs"))
        import numpy as np

        from tokenmill._images.items import naming, open_picture

        handles, hashes = [], []
        for index, given in enumerate(data["image"]):
            with naming(f"image {index}"):
                picture = open_picture(given, self._media.limits())
                with picture.rgb() as image:
                    extent, scaled = processor.extent(image.size), processor.scaled(image)
            runs = [one for one in processor.layout(extent) if isinstance(one, Run)]
            parts = list(map(self._run, map(processor.content, scaled, runs)))
            values = parts[0] if len(parts) == 1 else bytearray().join(parts)
            rows = np.frombuffer(values, np.float32).reshape(-1, processor.tower["width"])
            handles.append({"image_embeds": rows, "image_grid_thw": extent})
            hashes.append(list(struct.unpack(">8i", picture.digest())))
        params = DisaggregatedParams(multimodal_embedding_handles=handles, multimodal_hashes=hashes)
        return MultimodalEncoderOutput(fields.get("prompt"), params)

    def _run(self, image: _core.SegmentContent) -> bytearray:
        with self._lock:
            if self._tower is None:
                raise EngineStoppedError("the encoder has been shut down")
            return self._tower.encode(image)

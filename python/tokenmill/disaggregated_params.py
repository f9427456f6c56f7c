"""What a `MultimodalEncoder` hands to an `LLM`."""

from dataclasses import dataclass
from typing import Any

__all__ = ["DisaggregatedParams"]


@dataclass(kw_only=True)
class DisaggregatedParams:
    """It can be pickled, and so can go to another process."""

    request_type: str | None = None  # An LLM takes None and "context_and_generation".
    # For each image, its `image_embeds` and `image_grid_thw`.
    multimodal_embedding_handles: list[dict[str, Any]] | None = None
    multimodal_hashes: list[list[int]] | None = None  # for each image, 8 integers of 32 bits

from tokenmill._settings import NotBuilt

__all__ = ["DEFAULT_REQUEST_PRIORITY", "LoRARequest"]

DEFAULT_REQUEST_PRIORITY = 0.5


class LoRARequest(NotBuilt):
    """LoRA is not built."""

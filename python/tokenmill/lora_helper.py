from tokenmill._settings import NotBuilt

__all__ = ["LoraConfig"]


class LoraConfig(NotBuilt):
    """LoRA is not built."""

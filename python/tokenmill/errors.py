"""What tokenmill raises, besides ValueError, TypeError and NotImplementedError for arguments."""

__all__ = [
    "CheckpointError",
    "DeviceError",
    "EngineNotReadyError",
    "EngineStoppedError",
    "Error",
    "OutOfMemoryError",
    "QueueFullError",
    "RequestError",
]


class Error(RuntimeError):
    """The base of the errors below."""


class CheckpointError(Error):
    """A model's files are missing, damaged, inconsistent or of a kind that is not supported."""


class OutOfMemoryError(Error):
    """The model, its cache or a buffer does not fit in memory."""


class DeviceError(Error):
    """The device is absent or has reported a fault."""


class QueueFullError(Error):
    """`SchedulerConfig.max_queued_requests` requests already wait. Try again later."""


class EngineNotReadyError(Error):
    """The engine sleeps or is paused, or its weights are incomplete."""


class EngineStoppedError(Error):
    """The engine was shut down or has died."""


class RequestError(Error):
    """A request failed after it was accepted."""

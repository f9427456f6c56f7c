"""What one HTTP request has the engine do."""

from collections.abc import Sequence

from tokenmill._requests.submitted import Submitted
from tokenmill._server.errors import ApiError, cut_by_pause
from tokenmill.executor.result import CompletionOutput


class Job:
    """The engine's requests, one for each prompt. They are submitted and cancelled together."""

    def __init__(self, requests: Sequence[Submitted]) -> None:
        self.requests = requests
        self.failure: ApiError | None = None  # why the server has cancelled it

    def choices(self, request: Submitted) -> Sequence[CompletionOutput]:
        """As far as they have been read. A request that encodes has none."""
        return ()

    @property
    def output_tokens(self) -> int:
        return 0

    def cancel(self, failure: ApiError | None = None) -> None:
        self.failure = self.failure or failure
        for request in self.requests:
            request.abort()

    async def wait_for_end(self) -> None:
        for request in self.requests:
            await request._wait_async(lambda: request._ended)  # noqa: B023
            if request.error and request.aborted():
                raise self.failure or cut_by_pause()
            request._raise_if_failed()

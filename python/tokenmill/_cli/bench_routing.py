"""The flags with which `tokenmill bench layers` replaces a model's routing."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tokenmill._cli.bench_flags import Model

if TYPE_CHECKING:
    from tokenmill._bench.routing import Routing


def expert_counts(model: Model, arguments: dict[str, Any]) -> tuple[int, int]:
    """A layer's experts, and how many of them a token takes."""
    sizes = model.sizes(arguments)
    if sizes.experts == 0:
        raise ValueError(f"{model.name} has no experts")
    return sizes.experts, sizes.experts_per_token


@dataclass
class ReplayFlags:
    replay_file_path: Annotated[
        Path | None, Option(help="Send tokens to the experts in this file from `bench routing`.")
    ] = None
    replay_start_iter: Annotated[
        int | None, Option(min=0, help="Its first iteration to replay. Default: all that fit.")
    ] = None
    replay_stop_iter: Annotated[int | None, Option(min=0, help="Its last one.")] = None
    routing_skew: Annotated[
        float | None,
        Option(min=0, max=16, help="Draw experts by Zipf's law with this exponent; 0 is even."),
    ] = None

    def routing(
        self, model: Model, arguments: dict[str, Any], tokens: int, steps: int
    ) -> "Routing | None":
        """For `steps` steps of this many tokens each."""
        from tokenmill._bench import routing

        start, stop = self.replay_start_iter, self.replay_stop_iter
        if self.replay_file_path is None:
            if (start, stop) != (None, None):
                raise ValueError(
                    "--replay-start-iter and --replay-stop-iter need --replay-file-path"
                )
            if self.routing_skew is None:
                return None
            return routing.draw_zipf(
                self.routing_skew, tokens * steps, *expert_counts(model, arguments)
            )
        if self.routing_skew is not None:
            raise ValueError("give either --replay-file-path or --routing-skew")
        experts, choices = expert_counts(model, arguments)
        recorded = routing.read_calibration(self.replay_file_path, experts)
        chosen = routing.choose_steps(recorded, tokens, start, stop)
        if chosen.shape[2] != choices:
            raise ValueError(
                f"{self.replay_file_path} has {chosen.shape[2]} experts a token, and the model "
                f"{choices}"
            )
        return chosen

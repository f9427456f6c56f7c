"""The kinds of `speculative_config`."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill._options.settings import (
    INT32_MAX,
    POSITIVE,
    Settings,
    largest,
    no_effect,
    not_built,
    own,
    row,
)
from tokenmill._options.vllm_speculation import from_vllm


@dataclass(kw_only=True)
class DecodingBaseConfig(Settings):
    """What every kind of speculative decoding takes. In a dict, `decoding_type` names the kind."""

    decoding_type: ClassVar[str] = ""
    _method: ClassVar[str] = "none"  # the core's name

    max_draft_len: int | None = row("speculation.max_drafts", None)
    draft_len_schedule: dict[int, int] | None = row("speculation.schedule")
    max_concurrency: int | None = own(None, "No drafts above this batch size", range=POSITIVE)
    speculative_model: str | os.PathLike[str] | None = own(None, "A folder or a Hub id")
    speculative_model_dir: str | os.PathLike[str] | None = own(None, "Another name for it")

    enable_penalty: bool = no_effect(False, "penalties always apply")
    allow_advanced_sampling: bool = no_effect(False, "every sampling setting applies")

    acceptance_rate_window_size: int | None = not_built(None)
    acceptance_rate_threshold: float | None = not_built(None, why="the length follows acceptance")
    use_rejection_sampling: bool = not_built(False)
    use_dynamic_tree: bool | None = not_built(False, None, why="drafts form one chain")
    dynamic_tree_max_topK: int | None = not_built(None)
    max_total_draft_tokens: int | None = not_built(None)
    eagle_choices: Any = not_built(None)
    sa_config: Any = not_built(None)

    @classmethod
    def _from_mapping(cls, values: Mapping[str, Any]) -> Any:
        if cls.decoding_type:
            return super()._from_mapping(values)
        kinds = {kind.decoding_type: kind for kind in DecodingBaseConfig.__subclasses__()}
        kinds["Eagle"] = Eagle3DecodingConfig
        rest = dict(values) if "decoding_type" in values else from_vllm(values)
        name = rest.pop("decoding_type", None)
        for known, kind in kinds.items():
            if known.replace("_", "").lower() == str(name).replace("_", "").lower():
                return kind._from_mapping(rest)
        raise ValueError(
            f"speculative_config's decoding_type must be one of {', '.join(kinds)}, not {name!r}"
        )

    def _check_together(self) -> None:
        name = type(self).__name__
        self._take_alias("speculative_model", "speculative_model_dir")
        loads = self._method in ("eagle3", "draft_model")
        if loads != (self.speculative_model is not None):
            raise ValueError(f"{name} {'needs a' if loads else 'takes no'} speculative_model")
        if (schedule := self.draft_len_schedule) is None:
            return
        if self.max_concurrency is not None:
            raise ValueError(f"{name} takes max_concurrency or draft_len_schedule, not both")
        most = self.max_draft_len or largest("speculation.max_drafts")
        if not schedule or not all(
            type(batch) is type(length) is int and 1 <= batch <= INT32_MAX and 0 <= length <= most
            for batch, length in schedule.items()
        ):
            raise ValueError(
                f"{name}.draft_len_schedule must map batch sizes of 1 or more to lengths from 0 "
                f"to {most}, not {reprlib.repr(schedule)}"
            )
        self.draft_len_schedule = dict(schedule)

    def _take_alias(self, name: str, alias: str) -> None:
        """Moves the alias's value to the field that it stands for."""
        values = vars(self)
        if values[alias] is None:
            return
        if values[name] not in (None, values[alias]):
            raise ValueError(f"{type(self).__name__}.{alias} is another name for {name}: give one")
        values[name], values[alias] = values[alias], None


@dataclass(kw_only=True)
class NGramDecodingConfig(DecodingBaseConfig):
    """Drafts what followed an earlier occurrence of the last few tokens."""

    decoding_type: ClassVar[str] = "NGram"
    _method: ClassVar[str] = "ngram"

    max_matching_ngram_size: int = row("speculation.ngram.max_size")
    is_use_oldest: bool = row("speculation.ngram.oldest")
    is_public_pool: bool = row("speculation.ngram.shared")

    is_keep_all: bool = no_effect(True)


@dataclass(kw_only=True)
class SADecodingConfig(DecodingBaseConfig):
    """NGram with other defaults. A size of -1 is the largest."""

    decoding_type: ClassVar[str] = "SA"
    _method: ClassVar[str] = "ngram"

    max_matching_ngram_size: int = row("speculation.ngram.max_size", -1, unset=-1)
    enable_global_pool: bool = row("speculation.ngram.shared", False)


@dataclass(kw_only=True)
class Eagle3DecodingConfig(DecodingBaseConfig):
    """`speculative_model` is a head that was trained for the model. Also `EagleDecodingConfig`."""

    decoding_type: ClassVar[str] = "Eagle3"
    _method: ClassVar[str] = "eagle3"

    eagle3_layers_to_capture: list[int] | None = row("speculation.eagle3_layers")

    eagle3_one_model: bool | None = no_effect(True)


EagleDecodingConfig = Eagle3DecodingConfig


@dataclass(kw_only=True)
class MTPDecodingConfig(DecodingBaseConfig):
    """Drafts with the checkpoint's own multi-token prediction module."""

    decoding_type: ClassVar[str] = "MTP"
    _method: ClassVar[str] = "mtp"

    num_nextn_predict_layers: int | None = own(
        None, "Another name for `max_draft_len`", range=(1, largest("speculation.max_drafts"))
    )

    use_relaxed_acceptance_for_thinking: bool = own(
        False, "Keeps near misses while the model thinks, which changes the output"
    )
    relaxed_topk: int = row("speculation.relaxed.top_k", 1)
    relaxed_delta: float = row("speculation.relaxed.delta", 0.0)
    begin_thinking_phase_token: int | None = row("speculation.relaxed.open")
    end_thinking_phase_token: int | None = row("speculation.relaxed.close")

    mtp_eagle_one_model: bool = no_effect(True)

    use_mtp_vanilla: bool = not_built(False)

    def _check_together(self) -> None:
        self._take_alias("max_draft_len", "num_nextn_predict_layers")
        marks = (self.begin_thinking_phase_token, self.end_thinking_phase_token)
        is_default = (self.relaxed_topk, self.relaxed_delta, *marks) == (1, 0, None, None)
        if not (is_default or self.use_relaxed_acceptance_for_thinking):
            raise ValueError(
                "MTPDecodingConfig's relaxed_topk, relaxed_delta and thinking phase tokens need "
                "use_relaxed_acceptance_for_thinking=True"
            )
        super()._check_together()


@dataclass(kw_only=True)
class DraftTargetDecodingConfig(DecodingBaseConfig):
    """`speculative_model` is a smaller model with the same vocabulary."""

    decoding_type: ClassVar[str] = "Draft_Target"
    _method: ClassVar[str] = "draft_model"


@dataclass(kw_only=True)
class UserProvidedDecodingConfig(DecodingBaseConfig):
    """Drafts come from your own code."""

    decoding_type: ClassVar[str] = "User_Provided"
    _method: ClassVar[str] = "user"

    drafter: Any = own(None, "Its `prepare_draft_tokens` runs before each step")

    resource_manager: Any = not_built(None)

    def _check_together(self) -> None:
        if not callable(getattr(self.drafter, "prepare_draft_tokens", None)):
            raise ValueError(
                "UserProvidedDecodingConfig.drafter must have a method prepare_draft_tokens"
            )
        super()._check_together()

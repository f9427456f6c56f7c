"""Logits processors that were written for torch work, and so do those for numpy."""

import functools
import sys

import numpy as np
import pytest
import torch

from tiny import VOCAB, exactly
from tokenmill.errors import RequestError
from tokenmill.sampling_params import LogitsProcessor

BONUS = torch.zeros(VOCAB)
BONUS[31] = 1000


class Annotated(LogitsProcessor):
    def __call__(self, req_id, logits: torch.Tensor, token_ids, stream_ptr, client_id):
        assert isinstance(logits, torch.Tensor)
        last = torch.LongTensor(token_ids).to(logits.device)[:, -1]
        logits[:, :, 31] += (last > 0) * 100.0
        logits.masked_fill_(logits < 50, float("-inf"))


class WithAHelper:
    def __call__(self, req_id, logits, *rest):
        logits += self.bonus(logits)

    def bonus(self, logits):
        return torch.tensor(BONUS.tolist(), dtype=logits.dtype, device=logits.device)


def names_torch(token, req_id, logits, *rest):
    mask = torch.full_like(logits, -torch.inf)
    mask[..., token] = logits.max(-1).values
    logits.copy_(mask)


def adds_a_tensor(req_id, logits, *rest):
    logits += BONUS


def has_only_torchs_methods(req_id, logits, *rest):
    assert logits.size(-1) == logits.view(-1).numel() == VOCAB
    logits.fill_(-1)
    logits[..., 31].add_(logits.max(dim=-1).values.abs().item())


def for_numpy(req_id, logits, *rest):
    assert isinstance(logits, np.ndarray)
    assert (logits.dtype, logits.size, logits.view(np.int32).shape) == ("f4", VOCAB, (1, 1, VOCAB))
    assert type(logits.max()) is np.float32
    logits[..., 31] = np.abs(logits).max(axis=-1) + 1


def converts_by_itself(req_id, logits, *rest):
    torch.from_numpy(logits).add_(BONUS)


@pytest.mark.parametrize(
    "processor",
    [
        Annotated(),
        WithAHelper(),
        functools.partial(names_torch, 31),
        adds_a_tensor,
        has_only_torchs_methods,
        for_numpy,
        converts_by_itself,
        [Annotated(), for_numpy, adds_a_tensor],
    ],
)
def test_a_processor_edits_the_logits_in_its_own_library(cpu_llm, processor):
    result = cpu_llm.generate([20], exactly(3, logits_processor=processor))
    assert result.outputs[0].token_ids == [31] * 3


def test_a_batched_processor_gets_tensors_too(make_llm):
    def batched(req_ids, logits: list[torch.Tensor], *rest):
        for row in logits:
            row.add_(BONUS.to(row.dtype))

    llm = make_llm(batched_logits_processor=batched)
    results = llm.generate([[20], [21]], exactly(2, apply_batched_logits_processor=True))
    assert [result.outputs[0].token_ids for result in results] == [[31, 31]] * 2


def test_a_returned_tensor_must_be_the_logits(cpu_llm):
    def in_place(req_id, logits: torch.Tensor, *rest):
        return logits.add_(BONUS)

    def anew(req_id, logits: torch.Tensor, *rest):
        return logits + BONUS

    result = cpu_llm.generate([7], exactly(1, logits_processor=in_place))
    assert result.outputs[0].token_ids == [31]
    with pytest.raises(RequestError, match="in place"):
        cpu_llm.generate([7], exactly(1, logits_processor=anew))


def test_an_annotation_alone_needs_no_torch(cpu_llm, monkeypatch):
    def annotated(req_id, logits: "torch.Tensor", *rest):
        logits[..., 31] = 1000
        assert not hasattr(logits, "masked_fill_")

    monkeypatch.setitem(sys.modules, "torch", None)
    result = cpu_llm.generate([7], exactly(1, logits_processor=annotated))
    assert result.outputs[0].token_ids == [31]

"""The bans of generation_config.json take effect, and what is not built is refused."""

import pytest

import tiny
from tokenmill.errors import CheckpointError


@pytest.mark.parametrize("mode", ["trtllm", "auto"])
def test_the_checkpoints_bans_hold_beside_a_requests(make_llm, tmp_path, mode):
    stated = {"suppress_tokens": [20, tiny.VOCAB], "bad_words_ids": [[22, 22], [23]]}
    folder = tiny.write_model(tmp_path, generation_config=stated | {"eos_token_id": 23})
    llm = make_llm(folder=folder, generation_config=mode)
    ranked = tiny.fix_logits({20: 4, 21: 3, 22: 2, 23: 1, 24: 0})
    params = tiny.exactly(3, logits_processor=ranked, bad_token_ids=[21])
    assert llm.generate([7], params).outputs[0].token_ids == [22, 23, 22]


@pytest.mark.parametrize(
    "stated",
    [
        {"suppress_tokens": 5},
        {"suppress_tokens": [-1]},
        {"bad_words_ids": [5]},
        {"bad_words_ids": [[]]},
        {"num_beams": 4},
        {"begin_suppress_tokens": [5]},
    ],
)
def test_a_setting_that_cannot_take_effect_is_named(make_llm, tmp_path, stated):
    folder = tiny.write_model(tmp_path, generation_config=stated)
    with pytest.raises(CheckpointError, match=f"generation_config.json: {next(iter(stated))}"):
        make_llm(folder=folder, generation_config="auto")

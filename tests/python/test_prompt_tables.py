"""`prompt_embeds` and PEFT's prompt tuning, against transformers and PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file

from checkpoints import make_config, write_checkpoint
from reference import FP32_BOUND, load_reference, open_llm, random_prompts
from tiny import exactly
from tokenmill.executor import PromptAdapterRequest

LOGITS = exactly(1, return_generation_logits=True)
WIDTH = make_config()["hidden_size"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tables"), make_config(num_hidden_layers=2))
    with open_llm(folder) as llm:
        yield llm, load_reference(folder)


def assert_close(output, expected):
    actual = torch.tensor(output.outputs[0].generation_logits[0]).log_softmax(-1)
    assert (actual - expected.logits[0, -1].log_softmax(-1)).abs().max() < FP32_BOUND


def write_table(folder, rows, method="PROMPT_TUNING", **others):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": method}))
    save_file({"prompt_embeddings": rows, **others}, folder / "adapter_model.safetensors")
    return PromptAdapterRequest("table", 1, str(folder))


@torch.no_grad()
def test_different_tables_share_a_batch(models, tmp_path):
    llm, reference = models
    [prompt] = random_prompts(40)
    requests, expected = [None], [reference(torch.tensor([prompt]))]
    torch.manual_seed(0)
    for at, rows in enumerate([20, 20, 3]):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=rows)
        tuned = peft.get_peft_model(reference, config)
        tuned.save_pretrained(tmp_path / str(at))
        requests.append(PromptAdapterRequest("same", 1, str(tmp_path / str(at))))
        expected.append(tuned(torch.tensor([prompt])))
    for is_cached in (False, True):
        outputs = llm.generate([prompt] * 4, LOGITS, False, prompt_adapter_request=requests)
        assert [len(one.prompt_token_ids) for one in outputs] == [40, 60, 60, 43]
        assert [one.cached_tokens >= 32 for one in outputs] == [is_cached] * 4
        for output, wanted in zip(outputs, expected, strict=True):
            assert_close(output, wanted)


@torch.no_grad()
def test_a_table_that_is_saved_again_is_read_again(models, tmp_path):
    llm, reference = models
    for seed, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32]):
        rows = torch.randn(20 + seed, WIDTH, generator=torch.Generator().manual_seed(seed)).to(
            dtype
        )
        request = write_table(tmp_path, rows)
        output = llm.generate_async([7, 8], LOGITS, prompt_adapter_request=request).result()
        whole = torch.cat([rows.float(), reference.get_input_embeddings().weight[7:9]])
        assert_close(output, reference(inputs_embeds=whole[None]))


@torch.no_grad()
def test_embeddings_alone_and_among_tokens(models):
    llm, reference = models
    [ids] = random_prompts(9)
    mask = torch.tensor([1, 1, 0, 0, 1, 0, 0, 1, 1]).bool()
    whole = reference.get_input_embeddings()(torch.tensor(ids))
    whole[mask] = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))
    among = {"prompt_token_ids": ids, "prompt_embeds": whole[mask], "prompt_embeds_mask": mask}
    for output in llm.generate([{"prompt_embeds": whole[None]}, among], LOGITS, False):
        assert_close(output, reference(inputs_embeds=whole[None]))


def test_what_is_refused(models, tmp_path):
    llm, rows = models[0], torch.ones(2, WIDTH)
    for prompt, message in [
        ({"prompt_embeds": np.ones((2, 5))}, rf"shape \[rows, {WIDTH}\]"),
        ({"prompt_embeds": np.ones((2, 2, WIDTH))}, "one prompt's"),
        ({"prompt_embeds": rows * np.nan}, "finite|NaN"),
        ({"prompt_embeds": rows, "prompt_token_ids": [1]}, "2 rows for 1 tokens"),
        ({"prompt_embeds": rows, "prompt_embeds_mask": [1, 1]}, "needs prompt_token_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.generate(prompt, LOGITS, False)
    damaged = write_table(tmp_path / "damaged", rows)
    (tmp_path / "damaged/adapter_model.safetensors").write_bytes(b"\xff" * 20)
    for request, message in [
        (write_table(tmp_path / "narrow", torch.ones(2, 5)), "must have the shape"),
        (write_table(tmp_path / "prefix", rows, "PREFIX_TUNING"), "PREFIX_TUNING"),
        (write_table(tmp_path / "head", rows, score=torch.ones(1)), "also holds score"),
        (damaged, "is damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.generate([1], LOGITS, False, prompt_adapter_request=request)
    with pytest.raises(ValueError, match="must be a PEFT folder"):
        PromptAdapterRequest("missing", 1, str(tmp_path / "missing"))

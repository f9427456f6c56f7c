"""Adapters that PEFT makes and saves, and their runs in tokenmill."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from checkpoints import write_checkpoint
from reference import (
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    teacher_forced,
)
from tokenmill.llmapi import LoRARequest


def write_adapter(base, folder, **options):
    """Every tensor is random, and BF16 and FP16 both hold its values."""
    model = get_peft_model(load_reference(base), LoraConfig(**options))
    random = torch.Generator().manual_seed(3)
    for name, values in model.named_parameters():
        noise = torch.randn(values.shape, generator=random)
        if "magnitude" in name:
            values.data *= 1 + 0.2 * noise
        elif "lora_" in name and values.ndim > 1:
            deviation = 0.5 * values.shape[1] ** -0.5
            values.data.copy_((deviation * noise).bfloat16().half())  # It may be tied.
    model.save_pretrained(folder)
    return folder


def write_variants(root, config, variants):
    """The model's folder, and None for itself before a folder for each variant."""
    base = write_checkpoint(root / "base", config)
    return base, [None, *(write_adapter(base, root / name, **it) for name, it in variants.items())]


def load_adapted(base, adapter, dtype="float32"):
    model = load_reference(base, dtype)
    if adapter is None:
        return model
    return PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False)


def run_together(base, adapters, device="cpu", dtype="float32", **arguments):
    """For each adapter its two runs. All share one batch."""
    requests = [path and LoRARequest("", number, path) for number, path in enumerate(adapters)]
    prompts = random_prompts(70, 9)
    arguments |= {"max_batch_size": 16, "lora_config": {"max_lora_rank": 256}}
    with open_llm(base, device, dtype, **arguments) as llm:
        lora_request = [request for request in requests for _ in prompts]
        runs = generate(llm, prompts * len(adapters), lora_request=lora_request)
    return [runs[first : first + 2] for first in range(0, len(runs), 2)]


def assert_adapter_matches(base, adapter, model=None):
    [runs] = run_together(base, [adapter])
    assert_matches_in_fp32(runs, model or load_adapted(base, adapter))


def assert_fp32_matches_peft(base, adapters):
    plain = load_reference(base)
    for adapter, runs in zip(adapters, run_together(base, adapters), strict=True):
        model = load_adapted(base, adapter)
        assert_matches_in_fp32(runs, model)
        change = (teacher_forced(model, runs) - teacher_forced(plain, runs)).abs().max()
        assert adapter is None or change > 0.3

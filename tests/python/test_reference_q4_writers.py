"""4-bit files that other libraries write or decode, so that no layout is only our reading of it."""

import copy
import math
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from catalogue import CATALOGUE
from checkpoints import make_config, make_tensors, write_checkpoint
from q4_checkpoints import Integers, Scheme, write_q4_pair
from reference import assert_matches_in_fp32, load_reference, open_llm, run_tiny
from tokenmill import SamplingParams

CONFIG = make_config(
    hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
)


@torch.no_grad()
def compress(source, folder, preset, **changes):
    """Rounds to nearest with compressed-tensors, and returns the model as it decodes it."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = load_reference(source)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in filter(lambda it: hasattr(it, "weight_scale"), model.modules()):
        whole = getattr(module, "weight_global_scale", None)
        if whole is not None:
            # A power of two, because it decodes to BF16, which then holds every value.
            whole.copy_(generate_gparam(*module.weight.aminmax()).log2().floor().exp2())
        groups = module.weight.unflatten(1, (-1, scheme.weights.group_size))
        scales, zeros = calculate_qparams(*groups.aminmax(dim=-1), scheme.weights, whole)
        module.weight_scale.copy_(scales)
        module.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    decoded = load_reference(source)
    decoded.load_state_dict(model.state_dict(), strict=False)
    return decoded


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_files_of_compressed_tensors_match_its_own_decoding(tmp_path, preset):
    decoded = compress(write_checkpoint(tmp_path / "wide", CONFIG), tmp_path / "q4", preset)
    assert_matches_in_fp32(run_tiny(tmp_path / "q4", lengths=[30]), decoded)


def test_any_bytes_of_gpt_oss_mean_what_they_do_in_transformers(tmp_path):
    config = CATALOGUE["gpt_oss"] | {"intermediate_size": 64}
    wide = make_tensors(config)
    stored, random = dict(wide), torch.Generator().manual_seed(4)
    for name in [name for name, it in wide.items() if it.ndim == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        shape, options = (
            (experts, outputs, inputs // 32),
            {"dtype": torch.uint8, "generator": random},
        )
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, shape, **options)
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    own = {"quantization_config": {"quant_method": "mxfp4"}}
    runs = run_tiny(write_checkpoint(tmp_path / "q4", config | own, stored), lengths=[30])
    assert_matches_in_fp32(runs, load_reference(write_checkpoint(tmp_path / "wide", config, wide)))


def test_smollm2_in_4_bits_has_the_perplexity_of_its_dequantised_weights(smollm2, tmp_path, device):
    """A GPU's machine need not have compressed-tensors, so there the tests' own writer packs it."""
    if device == "cpu":
        quantised = tmp_path
        decoded = compress(smollm2, quantised, "W4A16_ASYM", group_size=64)
    else:
        config = load_reference(smollm2).config.to_dict()
        tensors = {
            name: it.float() for name, it in load_file(smollm2 / "model.safetensors").items()
        }
        quantised, wide = write_q4_pair(
            tmp_path, Scheme("awq", Integers("awq", 64)), config, tensors
        )
        decoded = load_reference(wide)
    text = Path(__file__).with_name("public_domain.txt").read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(smollm2).encode(text)[: 200 if device == "cpu" else 1536]
    with open_llm(quantised, device, "float16", max_num_tokens=512) as llm:
        [output] = llm.generate(ids, SamplingParams(max_tokens=1, prompt_logprobs=0)).outputs
    total = sum(output.prompt_logprobs[i][token].logprob for i, token in enumerate(ids[1:]))
    ours = math.exp(-total / (len(ids) - 1))
    with torch.no_grad():
        expected = decoded(torch.tensor([ids]), labels=torch.tensor([ids])).loss.exp().item()
    print(f"perplexity over {len(ids)} tokens: {ours:.3f}, and {expected:.3f} dequantised")
    assert ours == pytest.approx(expected, rel=0.005)
    assert ours < 100  # It still reads English.


@pytest.mark.skipif(not os.environ.get("TOKENMILL_AUTO_ROUND"), reason="set TOKENMILL_AUTO_ROUND=1")
@pytest.mark.parametrize(
    ("packing", "symmetric"), [("auto_awq", False), ("auto_gptq", True), ("llm_compressor", True)]
)
def test_files_of_auto_round_match_its_rounded_weights(smollm2, tmp_path, packing, symmetric):
    from auto_round import AutoRound

    model = load_reference(write_checkpoint(tmp_path / "wide", CONFIG))
    options = {"bits": 4, "group_size": 32, "sym": symmetric, "iters": 0, "disable_opt_rtn": True}
    quantiser = AutoRound(model, AutoTokenizer.from_pretrained(smollm2), **options)
    rounded = copy.deepcopy(quantiser.quantize()[0]).float()
    quantiser.save_quantized(str(tmp_path / "q4"), format=packing)
    [config] = (tmp_path / "q4").rglob("config.json")
    runs = run_tiny(config.parent, lengths=[30], skip_tokenizer_init=True)
    assert_matches_in_fp32(runs, rounded)

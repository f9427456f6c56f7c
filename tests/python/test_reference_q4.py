"""4-bit checkpoints of each format, against transformers on their dequantised weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

from catalogue import CATALOGUE
from checkpoints import SHARDS, make_config, make_tensors, write_checkpoint
from families import FAMILIES
from peft_adapters import load_adapted, run_together, write_adapter
from q4_checkpoints import Fp4, Integers, Scheme, compressed_config, static_fp8, write_q4_pair
from reference import (
    assert_at_most_twice_the_error,
    assert_close_in_16_bits,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
    teacher_forced,
)
from tokenmill._check.stored import dequantised
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import DraftTargetDecodingConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about saving the head

# Neither width is a multiple of 128, and the head's 211 outputs fill no word of codes.
DENSE = make_config(hidden_size=192, intermediate_size=288, num_hidden_layers=2, head_dim=32)
DENSE |= {"attention_bias": True, "mlp_bias": True}
WIDTHS = {"intermediate_size": 96, "moe_intermediate_size": 96, "num_hidden_layers": 2}
MOE = FAMILIES["qwen2_moe"] | WIDTHS | {"shared_expert_intermediate_size": 64}
GPT_OSS = CATALOGUE["gpt_oss"] | {"intermediate_size": 160}
KIMI = CATALOGUE["kimi_k25"] | {"text_config": CATALOGUE["kimi_k25"]["text_config"] | WIDTHS}

AWQ, SCATTERED = Integers("awq", 64), Integers("gptq", 64, scattered="parent")
W4A16 = Integers("compressed", symmetric=True, scale_dtype=torch.bfloat16)
NVFP4, MXFP4 = Fp4("modelopt"), Fp4("compressed", 32)
GPTQ_RULES = {"-:.*0.self_attn.k_proj": {}, r"+:.*\.up_proj": {"group_size": 32, "sym": True}}
SCHEMES = {
    "awq": Scheme("awq", AWQ),
    "awq_own_file": Scheme(
        "awq", Integers("awq", 128), {}, {"w_bit": 4, "q_group_size": 128}, "quant_config.json"
    ),
    "gptq": Scheme("gptq", Integers("gptq", 128, symmetric=True)),
    "gptq_v2_with_head": Scheme("gptq", Integers("gptq_v2"), {"lm_head": Integers("gptq_v2")}),
    "gptq_own_file": Scheme(
        "gptq", Integers("gptq", -1), {}, {"bits": 4, "group_size": -1}, "quantize_config.json"
    ),
    "gptq_small_groups": Scheme("gptq", Integers("gptq", 16)),
    "desc_act": Scheme("gptq", SCATTERED),
    "desc_act_apart": Scheme("gptq", Integers("gptq", 64, scattered="module")),
    "gptq_rules": Scheme(
        "gptq",
        Integers("gptq", 64),
        {"0.self_attn.k_proj": None, "up_proj": Integers("gptq", symmetric=True)},
        Integers("gptq", 64).config() | {"dynamic": GPTQ_RULES},
    ),
    "w4a16": Scheme("w4a16", W4A16),
    "w4a16_zero_points": Scheme("w4a16", Integers("compressed", 64, scattered="parent")),
    "w4a16_channels": Scheme("w4a16", Integers("compressed", -1, scale_dtype=torch.float32)),
    "nvfp4": Scheme("nvfp4", Fp4("compressed")),
    "mxfp4": Scheme("mxfp4", MXFP4),
    "compressed_groups": Scheme(
        "mxfp4+w4a16",
        W4A16,
        {"(v|gate)_proj": MXFP4},
        compressed_config("mixed-precision", Linear=W4A16, **{"re:.*(v|gate)_proj": MXFP4}),
    ),
    "modelopt": Scheme("nvfp4", NVFP4),
    "modelopt_mixed": Scheme(
        "fp8+nvfp4",
        NVFP4,
        {"[kvo]_proj": static_fp8, "lm_head": NVFP4},
        {
            "quantization": {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    **{name: {"quant_algo": "FP8"} for name in ("k_proj", "v_proj", "o_proj")},
                    **{
                        name: {"quant_algo": "NVFP4", "group_size": 16}
                        for name in ("mlp", "q_proj")
                    },
                    "lm_head": {"quant_algo": "W4A16_NVFP4"},
                },
            }
        },
        "hf_quant_config.json",
    ),
}
ROUTED = {"self_attn|shared_experts|mlp.[a-z]+_proj|vision|projector": None}
UNROUTED = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
GPT_OSS_SCHEME = Scheme("mxfp4", None, config={"quant_method": "mxfp4"})
CASES = {name: (scheme, DENSE) for name, scheme in SCHEMES.items()} | {
    "gpt_oss": (GPT_OSS_SCHEME, GPT_OSS),
    "kimi_k25": (Scheme("w4a16", W4A16, ROUTED, W4A16.config() | {"ignore": UNROUTED}), KIMI),
    "experts_awq_with_router": (Scheme("awq", AWQ, {r"mlp\.gate$": AWQ}), MOE),
    "experts_desc_act": (SCHEMES["desc_act"], MOE),
    "experts_nvfp4": (SCHEMES["modelopt"], MOE),
    "one_expert_left_out": (Scheme("w4a16", W4A16, {r"experts\.2\.": None}), MOE),
    "stacked_experts": (Scheme("w4a16", Integers("compressed")), CATALOGUE["granitemoe"] | WIDTHS),
    "latent_attention": (SCHEMES["desc_act"], FAMILIES["deepseek_v3"]),
    "delta_rule": (SCHEMES["awq"], FAMILIES["qwen3_next"]),
    "conv1d": (SCHEMES["gptq"], make_config("gpt2", hidden_size=96, n_inner=112)),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """By a case's name: its checkpoint, and the dequantised twin."""
    tensors, pairs = {}, {}

    def get(name):
        scheme, config = CASES[name]
        if id(config) not in tensors:
            tensors[id(config)] = make_tensors(config)
        if name not in pairs:
            folder = tmp_path_factory.mktemp(name)
            pairs[name] = write_q4_pair(folder, scheme, config, tensors[id(config)])
        return pairs[name]

    return get


@pytest.mark.parametrize("name", CASES)
def test_4_bits_match_the_dequantised_weights(pair, device, name):
    quantised, wide = pair(name)
    with open_llm(quantised, device, "float32" if device == "cpu" else "bfloat16") as llm:
        assert llm.info["quantization"] == CASES[name][0].name
        runs = generate(llm, random_prompts(*[30] if device == "cpu" else [130, 23]))
    if device == "cpu":
        assert_matches_in_fp32(runs, load_reference(wide))
    elif name == "modelopt_mixed":  # Its FP8 layers round their inputs to three bits.
        error = torch.cat([run.logprobs for run in runs]) - teacher_forced(
            load_reference(wide), runs
        )
        assert error.square().mean().sqrt() < 2**-2
    else:
        assert_close_in_16_bits(runs, wide)


@pytest.mark.parametrize("name", ["awq", "gpt_oss"])
def test_fp16_is_as_close_as_transformers(pair, device, name):
    quantised, wide = pair(name)
    assert_close_in_16_bits(run_tiny(quantised, device, "float16", lengths=[40]), wide, "float16")


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("awq", {"tensor_parallel_size": 2}),
        ("desc_act", {"tensor_parallel_size": 2}),
        ("gpt_oss", {"tensor_parallel_size": 2}),
        ("experts_desc_act", {"tensor_parallel_size": 2, "moe_expert_parallel_size": 1}),
        ("experts_nvfp4", {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2}),
        ("desc_act_apart", {"pipeline_parallel_size": 2}),
    ],
)
def test_ranks_take_their_parts(pair, name, ranks):
    quantised, wide = pair(name)
    assert_matches_in_fp32(run_tiny(quantised, lengths=[23], **ranks), load_reference(wide))


@pytest.mark.parametrize("name", ["desc_act", "desc_act_apart", "modelopt", "gpt_oss"])
def test_adapters_match_peft_on_the_dequantised_weights(pair, tmp_path, device, name):
    """DoRA reads the packed weights back."""
    quantised, wide = pair(name)
    options = {"use_dora": True, "target_modules": r".*\.\w+_proj"}
    if name == "gpt_oss":
        options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapter = write_adapter(wide, tmp_path, r=6, **{"target_modules": []} | options)
    if device == "cpu":
        [runs] = run_together(quantised, [adapter])
        assert_matches_in_fp32(runs, load_adapted(wide, adapter))
    else:
        [runs] = run_together(quantised, [adapter], device, "bfloat16")
        exact, peer = load_adapted(wide, adapter), load_adapted(wide, adapter, "bfloat16")
        assert_at_most_twice_the_error(runs, exact, peer)


def test_a_4_bit_model_drafts_for_its_twin_without_a_miss(pair):
    quantised, wide = pair("awq")
    drafter = DraftTargetDecodingConfig(max_draft_len=3, speculative_model=quantised)
    with open_llm(wide, speculative_config=drafter) as llm:
        runs = generate(llm, random_prompts(9), max_tokens=13)
        counts = llm._dispatcher.engine.statistics()
    assert counts["accepted_drafts"] == counts["drafted_tokens"] > 0
    assert_matches_in_fp32(runs, load_reference(wide))


@pytest.mark.parametrize("name", ["desc_act", "modelopt"])
def test_an_fp8_cache_gets_the_scales_of_the_dequantised_weights(tmp_path, name):
    """The values are so large that too small a scale would saturate them."""
    config = DENSE | {"num_hidden_layers": 1}
    tensors = make_tensors(config)
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 2**14
    folders = write_q4_pair(tmp_path, SCHEMES[name], config, tensors)
    [ours], [twins] = (
        run_tiny(it, lengths=[9], kv_cache_config={"dtype": "fp8"}) for it in folders
    )
    assert (ours.logprobs[:8] - twins.logprobs[:8]).abs().max() < 0.01


@pytest.mark.parametrize("name", ["awq", "gptq_rules", "desc_act_apart", "gpt_oss", "kimi_k25"])
def test_weights_stay_packed_and_dummy_ones_take_as_much(pair, name):
    quantised, _ = pair(name)
    stored = [it for shard in SHARDS for it in load_file(quantised / shard).items()]
    size = sum(it.nbytes for key, it in stored if "vision" not in key and "projector" not in key)
    with open_llm(quantised) as llm:
        assert llm.info["weight_bytes"] < 1.15 * size  # Rows this short need more padding.
        held = llm.info["weight_bytes"]
    with open_llm(quantised, load_format="dummy") as llm:
        assert llm.info["weight_bytes"] == pytest.approx(held, rel=0.05)


def test_quantization_must_name_the_checkpoints_method(pair):
    for name, method in [("awq", "awq_marlin"), ("gptq_own_file", "gptq"), ("gpt_oss", "mxfp4")]:
        open_llm(pair(name)[0], quantization=method).shutdown()
    open_llm(pair("kimi_k25")[0], quantization="compressed-tensors").shutdown()
    open_llm(pair("modelopt_mixed")[0], quantization="modelopt_fp4").shutdown()
    with pytest.raises(ValueError, match=r"quantization is 'gptq'.* quantised with awq"):
        open_llm(pair("awq")[0], quantization="gptq")
    with pytest.raises(ValueError, match=r"quantization is 'awq'.* is not quantised"):
        open_llm(pair("awq")[1], quantization="awq")
    with pytest.raises(ValueError, match=r"quantization is 'fp8'.* no layer"):
        open_llm(pair("awq")[0], quantization="fp8")
    with open_llm(pair("gpt_oss")[0], quantization="fp8") as llm:
        assert llm.info["quantization"] == "fp8+mxfp4"


INT8 = compressed_config("pack-quantized", Linear=W4A16)
INT8["config_groups"]["group_0"]["weights"]["num_bits"] = 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 3}, "bits is 3; 3-bit weights are not supported"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit weights"),
        (SCATTERED.config() | {"dynamic": {"+:.*": {"bits": 2}}}, "2-bit weights"),
        (SCATTERED.config() | {"checkpoint_format": "marlin"}, 'format is "marlin".*packed for'),
        (SCATTERED.config() | {"is_marlin_format": True}, "is_marlin_format is true"),
        (AWQ.config() | {"version": "gemv"}, 'version is "gemv"'),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes.*not supported"),
        ({"load_in_8bit": True}, "bitsandbytes is not supported"),
        (INT8, "8-bit weights"),
        (compressed_config("marlin-24", Linear=W4A16), "marlin-24"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"quantization_config": settings}))
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path)


@pytest.mark.parametrize("name", [*SCHEMES, "stacked_experts"])
def test_check_decodes_each_format(pair, name):
    quantised, wide = pair(name)
    decoded = dequantised(quantised, torch.float32, conv1d=False)
    for key, values in load_file(wide / "model.safetensors").items():
        torch.testing.assert_close(decoded[key], values)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(CheckpointError, match="GGUF is not supported"):
            open_llm(path)


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("name", "tensor", "damage", "message"),
    [
        ("awq", UP + "qweight", lambda it: it.T, r"qweight has shape \[36, 192\].*\[192, 36\]"),
        ("awq", UP + "scales", lambda it: it[:2], r"scales has shape \[2, 288\].*\[3, 288\]"),
        ("awq", UP + "qzeros", None, "has no tensor .*qzeros"),
        ("awq", UP + "qweight", torch.Tensor.float, "qweight has type F32.* needs I32"),
        ("awq", "model.layers.1.mlp.act.scales", lambda _: torch.rand(288), "act.scales"),
        ("desc_act", UP + "g_idx", lambda it: it + 1, "names group 3, and there are 3"),
        ("desc_act", UP + "g_idx", None, "has no tensor .*g_idx"),
        ("w4a16_zero_points", UP + "weight_zero_point", None, "no tensor .*weight_zero_point"),
        ("modelopt", UP + "weight_scale_2", torch.zeros_like, "scale_2 is 0"),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj_scales", lambda it: it[1:], "has shape"),
    ],
)
def test_a_damaged_tensor_is_named(pair, tmp_path, name, tensor, damage, message):
    quantised, _ = pair(name)
    stored = {key: it for shard in SHARDS for key, it in load_file(quantised / shard).items()}
    before = stored.pop(tensor, None)
    stored |= {tensor: damage(before).contiguous()} if damage else {}
    write_checkpoint(tmp_path, json.loads((quantised / "config.json").read_text()), stored)
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path)


def test_packed_tensors_without_their_config_are_refused(pair):
    with pytest.raises(CheckpointError, match=r"qweight, which is quantised.* does not say how"):
        open_llm(pair("awq")[0], model_kwargs={"quantization_config": None})

"""The families with experts or latent attention, against transformers.

Below FP32, rounding decides near-ties between experts, and one changed expert moves a token's
log-probabilities by more than all other rounding does. So there the reference is made to follow
tokenmill's routes, and the routes are checked apart.
"""

import functools
import os

import pytest
import torch

from checkpoints import VOCAB, write_checkpoint
from moe_checkpoints import FAMILIES, YARN, make_moe_tensors
from reference import (
    assert_at_most_twice_the_error,
    assert_matches_in_fp32,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
)
from test_reference_fp8 import FORMATS, load_imitation, rounded_input, write_pair
from tokenmill import SamplingParams
from tokenmill._bench import presets
from tokenmill.errors import CheckpointError

VARIANTS = {
    "mixtral_defaults": {
        key: value
        for key, value in FAMILIES["mixtral"].items()
        if key not in ("rms_norm_eps", "sliding_window")
    },
    "qwen3_moe_every_other_layer": FAMILIES["qwen3_moe"]
    | {"decoder_sparse_step": 2, "norm_topk_prob": False, "attention_bias": True},
    "glm4_moe_groups_and_yarn": FAMILIES["glm4_moe"]
    | {"n_group": 3, "topk_group": 2, "use_qk_norm": False, "rope_scaling": YARN},
    "deepseek_v2_groups": FAMILIES["deepseek_v2"]
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    | {"q_lora_rank": 32, "routed_scaling_factor": 4.0, "attention_bias": True},
    "deepseek_v3_halves": FAMILIES["deepseek_v3"]
    | {"rope_interleave": False, "rope_scaling": None, "norm_topk_prob": False},
}
# Experts stay in FP8 under block scales only if they fill whole blocks.
BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
FP8_CASES = {
    "modelopt_in_config": FAMILIES["mixtral"] | BLOCKS,
    "compressed_dynamic": FAMILIES["glm4_moe"] | BLOCKS,
    "compressed_block": FAMILIES["qwen3_moe"] | BLOCKS | {"head_dim": 64},
    "block": FAMILIES["deepseek_v3"] | BLOCKS | {"num_key_value_heads": 4, "q_lora_rank": 128},
}

# Shapes that Hopper's kernels for few rows, and for MLA's expanded form, take.
HOPPER_CASES = {
    "deepseek_v2": {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"num_key_value_heads": 4},
    "qwen2_moe": {"shared_expert_intermediate_size": 192, "mlp_only_layers": []},
    "glm4_moe": {"head_dim": 256},
}


def write_sparse(folder, config):
    return write_checkpoint(folder, config, make_moe_tensors(config))


class Follower:
    """Sends a model's tokens where these runs sent them, and counts where it would not have."""

    def __init__(self, model, runs):
        self.routes = {len(run.inputs): run.routes for run in runs}
        self.own = []  # per call of a router, the experts that it chose, in ascending order
        self.followed = []
        self.always_normalises = model.config.model_type.startswith(
            ("mixtral", "granite", "qwen3_5")
        )
        names = (".gate", ".router")
        routers = [module for name, module in model.named_modules() if name.endswith(names)]
        for layer, router in enumerate(routers):
            router.register_forward_hook(functools.partial(self.reroute, layer))

    def reroute(self, layer, router, _inputs, outputs):
        logits, own_weights, own = outputs
        chosen = self.routes[len(logits)][:, layer]
        self.own.append(own.sort().values)
        self.followed.append(chosen.sort().values)
        biased = hasattr(router, "e_score_correction_bias")
        scores = logits.float().sigmoid() if biased else logits.float().softmax(-1)
        weights = scores.gather(1, chosen)
        if getattr(router, "norm_topk_prob", self.always_normalises):
            weights /= weights.sum(-1, keepdim=True)
        weights *= getattr(router, "routed_scaling_factor", 1)
        return logits, weights.to(own_weights.dtype), chosen


def differences(routes, others):
    return (torch.cat(routes) != torch.cat(others)).any(-1).sum().item()


def assert_close_along_the_same_routes(runs, exact, peer):
    follower, peer_follower = Follower(exact, runs), Follower(peer, runs)
    assert_at_most_twice_the_error(runs, exact, peer)
    # Counts this small vary by chance, so 1% of the choices may differ besides.
    chance = len(torch.cat(follower.own)) / 100
    peers = differences(peer_follower.own, follower.own)
    assert differences(follower.followed, follower.own) <= 2 * peers + chance


def round_inputs_of_experts(model, activations):
    def forward(experts, x, chosen, weights):
        out = torch.zeros_like(x)
        for expert in chosen.unique():
            rows, places = torch.where(chosen == expert)
            both = rounded_input(x[rows], activations) @ experts.gate_up_proj[expert].T
            gate, up = both.chunk(2, -1)
            y = rounded_input(experts.act_fn(gate) * up, activations) @ experts.down_proj[expert].T
            out.index_add_(0, rows, (y * weights[rows, places, None]).to(x.dtype))
        return out

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = functools.partial(forward, module)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_fp32_and_its_routes_match_transformers(tmp_path, name):
    write_sparse(tmp_path, (FAMILIES | VARIANTS)[name])
    runs, model = run_tiny(tmp_path, "cpu", "float32"), load_reference(tmp_path)
    assert_matches_in_fp32(runs, model)
    follower = Follower(model, runs)
    assert_matches_in_fp32(runs, model)
    assert differences(follower.followed, follower.own) == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_16_bit_error_is_at_most_twice_transformers(tmp_path, device, name, dtype):
    write_sparse(tmp_path, FAMILIES[name])
    runs = run_tiny(tmp_path, device, dtype)
    exact, peer = load_reference(tmp_path), load_reference(tmp_path, dtype)
    assert_close_along_the_same_routes(runs, exact, peer)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", HOPPER_CASES)
def test_long_prompts_and_few_rows_keep_that_error(tmp_path, device, name):
    write_sparse(tmp_path, FAMILIES[name] | BLOCKS | HOPPER_CASES[name])
    runs = run_tiny(
        tmp_path, device, "bfloat16", lengths=(23, 700, 2400), max_num_tokens=600, max_seq_len=2500
    )
    exact, peer = load_reference(tmp_path), load_reference(tmp_path, "bfloat16")
    assert_close_along_the_same_routes(runs, exact, peer)


@pytest.mark.parametrize("name", FP8_CASES)
def test_fp8_matches_the_dequantised_weights_and_its_roundings(tmp_path, device, name):
    quantised, wide = write_pair(tmp_path, FORMATS[name], FP8_CASES[name], make_moe_tensors)
    exact = load_reference(wide)
    if device == "cpu":
        assert_matches_in_fp32(run_tiny(quantised, "cpu", "float32"), exact)
        peer = load_reference(wide, "bfloat16")
    else:
        peer = load_imitation(wide, "bfloat16", FORMATS[name].activations, fp8_kv=False)
        round_inputs_of_experts(peer, FORMATS[name].activations)
    assert_close_along_the_same_routes(run_tiny(quantised, device, "bfloat16"), exact, peer)


@pytest.mark.parametrize("name", FP8_CASES)
def test_two_ranks_each_take_their_part_of_the_fp8_scales(tmp_path, name):
    config = FP8_CASES[name] | {"intermediate_size": 256, "moe_intermediate_size": 256}
    if "kv_lora_rank" in config:  # Each rank needs whole blocks.
        config |= dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 64)
    else:
        config |= {"head_dim": 128}
    quantised, wide = write_pair(tmp_path, FORMATS[name], config, make_moe_tensors)
    runs = run_tiny(quantised, "cpu", "float32", lengths=(23,), tensor_parallel_size=2)
    assert_matches_in_fp32(runs, load_reference(wide))


@pytest.mark.skipif(not os.environ.get("TOKENMILL_FULL_WIDTH"), reason="needs 20 GiB of memory")
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v2-lite"])
def test_two_layers_at_full_width(tmp_path, device, name):
    config = presets.CONFIGS[name] | {"num_hidden_layers": 2}
    config |= {"vocab_size": VOCAB, "eos_token_id": 2}
    tensors = {key: values.bfloat16() for key, values in make_moe_tensors(config).items()}
    write_checkpoint(tmp_path, config, tensors)
    runs = run_tiny(tmp_path, device, "bfloat16", lengths=(300, 23), max_num_tokens=256)
    exact, peer = load_reference(tmp_path), load_reference(tmp_path, "bfloat16")
    assert_close_along_the_same_routes(runs, exact, peer)


@pytest.mark.parametrize(
    ("name", "published_names"), [("deepseek_v3", True), ("deepseek_v3", False), ("mixtral", False)]
)
def test_a_checkpoint_saved_by_transformers(tmp_path, name, published_names):
    model = load_reference(write_sparse(tmp_path / "made", FAMILIES[name]))
    model.save_pretrained(tmp_path / "saved", save_original_format=published_names)
    assert_matches_in_fp32(run_tiny(tmp_path / "saved", "cpu", "float32"), model)


def test_routes_are_whole_after_a_prefix_hit_and_grow_in_a_stream(tmp_path):
    write_sparse(tmp_path, FAMILIES["qwen2_moe"])
    [prompt] = random_prompts(70)
    params = SamplingParams(
        max_tokens=6, temperature=0, ignore_eos=True, return_routed_experts=True
    )
    with open_llm(tmp_path, "cpu", "float32", skip_tokenizer_init=True) as llm:
        cold = llm.generate(prompt, params, use_tqdm=False).outputs[0].routed_experts
        assert cold.shape == (75, 2, 3)
        for warm in llm.generate_async(prompt, params, streaming=True):
            choice = warm.outputs[0]
            assert choice.routed_experts.tolist() == cold[: 69 + choice.length].tolist()
        assert warm.cached_tokens == 69


def test_routes_are_refused_for_a_dense_model(cpu_llm):
    with pytest.raises(ValueError, match="no mixture of experts"):
        cpu_llm.generate([7], SamplingParams(return_routed_experts=True))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6"),
        ("mixtral", {"num_experts": 4}, "another key gives 4 experts"),
        ("qwen3_moe", {"num_experts": 11}, r"mlp.gate.weight has shape \[10, 96\]"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "gptq"}}, "gptq.*not supported"),
        ("glm4_moe", {"architectures": ["GlmMoeDsaForCausalLM"]}, "GlmMoeDsaForCausalLM"),
        ("glm4_moe", {"partial_rotary_factor": 0.25}, "partial_rotary_factor is 0.25"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is true"),
        ("deepseek_v2", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"model_type": "deepseek_v4"}, "deepseek_v4"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5.*divide"),
        ("deepseek_v3", {"n_group": 12}, "topk_group is 2.*3 experts"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, settings, message):
    write_checkpoint(tmp_path, FAMILIES[family] | settings, make_moe_tensors(FAMILIES[family]))
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path, "cpu", "auto", skip_tokenizer_init=True)


def test_latent_attention_refuses_an_fp8_cache(tmp_path):
    write_sparse(tmp_path, FAMILIES["deepseek_v2"])
    with pytest.raises(ValueError, match="MLA has no FP8 KV cache"):
        open_llm(
            tmp_path, "cpu", "auto", skip_tokenizer_init=True, kv_cache_config={"dtype": "fp8"}
        )

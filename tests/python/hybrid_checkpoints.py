"""Tiny checkpoints of the families with recurrent layers, under their published tensor names."""

import torch

from checkpoints import VOCAB, Tensors, make_config

HIDDEN = 96
SMALL = {"hidden_size": HIDDEN, "intermediate_size": 112}
NEMOTRON = SMALL | {
    "layer_norm_epsilon": 0.01,
    "head_dim": 24,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 40,
    "chunk_size": 32,
    "num_hidden_layers": 4,
}
NEMOTRON_EXPERTS = NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 72,
    "routed_scaling_factor": 1.5,
}
QWEN = SMALL | {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
QWEN_EXPERTS = QWEN | {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
SECTIONS = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e5,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    }
}


def with_vision_tower(family, text):
    return {
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": family,
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2},
    }


FAMILIES = {
    "mamba2": make_config(
        "mamba2",
        **SMALL,
        layer_norm_epsilon=0.01,
        num_heads=8,
        head_dim=24,
        n_groups=4,
        state_size=24,
        chunk_size=32,
        norm_before_gate=True,
        time_step_limit=[0.0, float("inf")],
    ),
    "nemotron_h": make_config("nemotron_h", **NEMOTRON, hybrid_override_pattern="M*-M"),
    "nemotron_3": make_config("nemotron_h", **NEMOTRON_EXPERTS, moe_latent_size=48),
    "granite": make_config(
        "granitemoehybrid",
        hidden_size=HIDDEN,
        intermediate_size=40,
        shared_intermediate_size=72,
        num_local_experts=6,
        num_experts_per_tok=2,
        layer_types=["mamba", "attention", "mamba"],
        mamba_n_heads=8,
        mamba_d_state=24,
        mamba_chunk_size=32,
        position_embedding_type="nope",
        attention_multiplier=0.15,
        embedding_multiplier=3,
        residual_multiplier=0.4,
        logits_scaling=1.5,
        tie_word_embeddings=True,
    ),
    "qwen3_next": make_config("qwen3_next", **QWEN_EXPERTS, mlp_only_layers=[1]),
    "qwen3_5": with_vision_tower("qwen3_5", make_config("qwen3_5_text", **QWEN, **SECTIONS)),
    "qwen3_5_moe": with_vision_tower(
        "qwen3_5_moe", make_config("qwen3_5_moe_text", **QWEN_EXPERTS, **SECTIONS)
    ),
}


def add_recurrent(tensors, module, heads, channels, convolution_bias):
    """The slowest head remembers hundreds of tokens, and the fastest about one."""
    tensors.add(f"{module}.A_log", (heads,), torch.linspace(-5, 0.5, heads), 0.1)
    tensors.add(f"{module}.dt_bias", (heads,), -1, 0.5)
    tensors.add(f"{module}.conv1d.weight", (channels, 1, 4), 0, 0.5)
    if convolution_bias:
        tensors.add(f"{module}.conv1d.bias", (channels,), 0, 0.3)


def add_mamba(tensors, module, sizes, bias, convolution_bias):
    heads, head_dim, groups, state = sizes
    width = heads * head_dim
    channels = width + 2 * groups * state
    add_recurrent(tensors, module, heads, channels, convolution_bias)
    tensors.add(f"{module}.D", (heads,), 1, 0.3)
    tensors.linear(f"{module}.in_proj", width + channels + heads, HIDDEN, bias)
    tensors.norm(f"{module}.norm", width)
    tensors.linear(f"{module}.out_proj", HIDDEN, width, bias)


def add_gdn(tensors, module, config):
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    width = heads * size
    channels = width + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    add_recurrent(tensors, module, heads, channels, convolution_bias=False)
    parts = {"qkv": channels, "z": width, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        parts = {"qkvz": channels + width, "ba": 2 * heads}
    for name, outputs in parts.items():
        tensors.linear(f"{module}.in_proj_{name}", outputs, HIDDEN)
    tensors.norm(f"{module}.norm", size)
    tensors.linear(f"{module}.out_proj", HIDDEN, width)


def add_attention(tensors, module, config, gated=False):
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, bias = config.get("head_dim", HIDDEN // heads), config.get("attention_bias")
    for name, count in [("q", heads * (1 + gated)), ("k", kv_heads), ("v", kv_heads)]:
        tensors.linear(f"{module}.{name}_proj", count * size, HIDDEN, bias)
    tensors.linear(f"{module}.o_proj", HIDDEN, heads * size, bias)


def add_relu_mlp(tensors, module, inputs, width, bias=False):
    tensors.linear(f"{module}.up_proj", width, inputs, bias)
    tensors.linear(f"{module}.down_proj", inputs, width, bias)


def add_stacked(tensors, names, experts, width):
    tensors.add(names[0], (experts, 2 * width, HIDDEN), 0, 1.2 * HIDDEN**-0.5)
    tensors.add(names[1], (experts, HIDDEN, width), 0, 1.2 * width**-0.5)


def add_mamba2_layer(tensors, layer, config, _index):
    sizes = [config[key] for key in ("num_heads", "head_dim", "n_groups", "state_size")]
    tensors.norm(f"{layer}.norm", HIDDEN)
    biases = config.get("use_bias"), config.get("use_conv_bias", True)
    add_mamba(tensors, f"{layer}.mixer", sizes, *biases)


def add_nemotron_layer(tensors, layer, config, index):
    kind, module = config["hybrid_override_pattern"][index], f"{layer}.mixer"
    tensors.norm(f"{layer}.norm", HIDDEN)
    if kind == "M":
        keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size")
        add_mamba(tensors, module, [config[key] for key in keys], config.get("use_bias"), True)
    elif kind == "*":
        add_attention(tensors, module, config)
    elif kind == "-":
        add_relu_mlp(tensors, module, HIDDEN, config["intermediate_size"], config.get("mlp_bias"))
    else:
        experts, latent = config["n_routed_experts"], config.get("moe_latent_size")
        tensors.linear(f"{module}.gate", experts, HIDDEN)
        tensors.add(f"{module}.gate.e_score_correction_bias", (experts,), 0, 0.15)
        for expert in range(experts):
            width = config["moe_intermediate_size"]
            add_relu_mlp(tensors, f"{module}.experts.{expert}", latent or HIDDEN, width)
        width = config["moe_shared_expert_intermediate_size"]
        add_relu_mlp(tensors, f"{module}.shared_experts", HIDDEN, width)
        if latent:
            tensors.linear(f"{module}.fc1_latent_proj", latent, HIDDEN)
            tensors.linear(f"{module}.fc2_latent_proj", HIDDEN, latent)


def add_granite_layer(tensors, layer, config, index):
    tensors.norm(f"{layer}.input_layernorm", HIDDEN)
    tensors.norm(f"{layer}.post_attention_layernorm", HIDDEN)
    if config["layer_types"][index] == "mamba":
        heads, groups = config["mamba_n_heads"], config.get("mamba_n_groups", 1)
        sizes = heads, 2 * HIDDEN // heads, groups, config["mamba_d_state"]
        add_mamba(tensors, f"{layer}.mamba", sizes, config.get("mamba_proj_bias"), True)
    else:
        add_attention(tensors, f"{layer}.self_attn", config)
    width = config["shared_intermediate_size"]
    tensors.linear(f"{layer}.shared_mlp.input_linear", 2 * width, HIDDEN)
    tensors.linear(f"{layer}.shared_mlp.output_linear", HIDDEN, width)
    if experts := config["num_local_experts"]:
        module = f"{layer}.block_sparse_moe"
        tensors.linear(f"{module}.router.layer", experts, HIDDEN)
        names = [f"{module}.{side}_linear.weight" for side in ("input", "output")]
        add_stacked(tensors, names, experts, config["intermediate_size"])


def add_qwen_layer(tensors, layer, config, index):
    norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
    interval = config.get("full_attention_interval")
    if (index + 1) % interval if interval else config["layer_types"][index] == "linear_attention":
        add_gdn(tensors, f"{layer}.linear_attn", config)
    else:
        add_attention(tensors, f"{layer}.self_attn", config, gated=True)
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], config["head_dim"])
    for name, size in norms.items():
        tensors.add(f"{layer}.{name}.weight", (size,), 0, 0.3)
    module, experts = f"{layer}.mlp", config.get("num_experts")
    if not experts or index in config.get("mlp_only_layers", []):
        tensors.mlp(module, HIDDEN, config["intermediate_size"])
        return
    tensors.linear(f"{module}.gate", experts, HIDDEN)
    tensors.linear(f"{module}.shared_expert_gate", 1, HIDDEN)
    tensors.mlp(f"{module}.shared_expert", HIDDEN, config["shared_expert_intermediate_size"])
    width = config["moe_intermediate_size"]
    if config["model_type"] == "qwen3_next":
        for expert in range(experts):
            tensors.mlp(f"{module}.experts.{expert}", HIDDEN, width)
    else:
        names = [f"{module}.experts.{name}" for name in ("gate_up_proj", "down_proj")]
        add_stacked(tensors, names, experts, width)


def make_hybrid_tensors(config):
    tensors = Tensors()
    prefix, table, norm = "model", "embed_tokens", "norm"
    if "text_config" in config:
        config, prefix = config["text_config"], "model.language_model"
        tensors.norm("model.visual.merger.norm", 16)
    family = config["model_type"]
    if family in ("mamba2", "nemotron_h"):
        prefix, table, norm = "backbone", "embeddings", "norm_f"
    add_layer = {
        "mamba2": add_mamba2_layer,
        "nemotron_h": add_nemotron_layer,
        "granitemoehybrid": add_granite_layer,
    }.get(family, add_qwen_layer)
    tensors.add(f"{prefix}.{table}.weight", (VOCAB, HIDDEN), 0, 0.2)
    tensors.add(f"{prefix}.{norm}.weight", (HIDDEN,), 0 if "qwen" in family else 1, 0.3)
    if not config.get("tie_word_embeddings"):
        tensors.linear("lm_head", VOCAB, HIDDEN)
    for index in range(config["num_hidden_layers"]):
        add_layer(tensors, f"{prefix}.layers.{index}", config, index)
    return dict(tensors)

"""Tiny checkpoints of the families with experts, under their published tensor names."""

from checkpoints import Tensors, make_config

YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
SMALL = {"hidden_size": 96, "intermediate_size": 112, "moe_intermediate_size": 40}
LATENT = SMALL | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
}
FAMILIES = {
    "mixtral": make_config(
        "mixtral", **SMALL, num_local_experts=5, num_experts_per_tok=2, sliding_window=37
    ),
    "qwen2_moe": make_config(
        "qwen2_moe",
        **SMALL,
        num_experts=7,
        num_experts_per_tok=3,
        shared_expert_intermediate_size=72,
        mlp_only_layers=[1],
        use_sliding_window=True,
        sliding_window=21,
        max_window_layers=2,
    ),
    "qwen3_moe": make_config(
        "qwen3_moe",
        **SMALL,
        num_experts=10,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        head_dim=24,
    ),
    "glm4_moe": make_config(
        "glm4_moe",
        **SMALL,
        n_routed_experts=9,
        n_shared_experts=1,
        num_experts_per_tok=3,
        first_k_dense_replace=1,
        routed_scaling_factor=1.5,
        head_dim=48,
        attention_bias=True,
        use_qk_norm=True,
    ),
    "deepseek_v2": make_config(
        "deepseek_v2",
        **LATENT,
        q_lora_rank=None,
        n_shared_experts=2,
        rope_scaling=YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek_v3": make_config(
        "deepseek_v3",
        **LATENT,
        q_lora_rank=56,
        n_shared_experts=1,
        n_group=4,
        topk_group=2,
        rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
}


def add_attention(tensors, module, config):
    family, hidden = config["model_type"], config["hidden_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", hidden // heads)
    bias = config.get("attention_bias", family == "qwen2_moe")
    for name, count in [("q", heads), ("k", kv_heads), ("v", kv_heads)]:
        tensors.linear(f"{module}.{name}_proj", count * size, hidden, bias)
        if name != "v" and config.get("use_qk_norm", family == "qwen3_moe"):
            tensors.norm(f"{module}.{name}_norm", size)
    tensors.linear(f"{module}.o_proj", hidden, heads * size, bias and family == "qwen3_moe")


def add_mla(tensors, module, config):
    hidden, heads, rank = (
        config["hidden_size"],
        config["num_attention_heads"],
        config["kv_lora_rank"],
    )
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value, bias = config["v_head_dim"], config.get("attention_bias")
    if query_rank := config["q_lora_rank"]:
        tensors.linear(f"{module}.q_a_proj", query_rank, hidden, bias)
        tensors.norm(f"{module}.q_a_layernorm", query_rank)
        tensors.linear(f"{module}.q_b_proj", heads * (plain + rotated), query_rank)
    else:
        tensors.linear(f"{module}.q_proj", heads * (plain + rotated), hidden)
    tensors.linear(f"{module}.kv_a_proj_with_mqa", rank + rotated, hidden, bias)
    tensors.norm(f"{module}.kv_a_layernorm", rank)
    tensors.linear(f"{module}.kv_b_proj", heads * (plain + value), rank)
    tensors.linear(f"{module}.o_proj", hidden, heads * value, bias)


def add_experts(tensors, layer, config):
    family, hidden = config["model_type"], config["hidden_size"]
    if family == "mixtral":
        module = f"{layer}.block_sparse_moe"
        tensors.linear(f"{module}.gate", config["num_local_experts"], hidden)
        for expert in range(config["num_local_experts"]):
            names = ("w1", "w3", "w2")
            tensors.mlp(f"{module}.experts.{expert}", hidden, config["intermediate_size"], names)
        return
    module, width = f"{layer}.mlp", config["moe_intermediate_size"]
    experts = config.get("num_experts") or config["n_routed_experts"]
    tensors.linear(f"{module}.gate", experts, hidden)
    for expert in range(experts):
        tensors.mlp(f"{module}.experts.{expert}", hidden, width)
    if family in ("glm4_moe", "deepseek_v3"):
        tensors.add(f"{module}.gate.e_score_correction_bias", (experts,), 0, 0.15)
    if family == "qwen2_moe":
        tensors.mlp(f"{module}.shared_expert", hidden, config["shared_expert_intermediate_size"])
        tensors.linear(f"{module}.shared_expert_gate", 1, hidden)
    if shared := config.get("n_shared_experts"):
        tensors.mlp(f"{module}.shared_experts", hidden, shared * width)


def make_moe_tensors(config):
    tensors, hidden = Tensors(), config["hidden_size"]
    tensors.add("model.embed_tokens.weight", (config["vocab_size"], hidden), 0, 0.2)
    tensors.norm("model.norm", hidden)
    tensors.linear("lm_head", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        add = add_mla if "kv_lora_rank" in config else add_attention
        add(tensors, f"{layer}.self_attn", config)
        if (
            index < config.get("first_k_dense_replace", 0)
            or index in config.get("mlp_only_layers", [])
            or (index + 1) % config.get("decoder_sparse_step", 1)
        ):
            tensors.mlp(f"{layer}.mlp", hidden, config["intermediate_size"])
        else:
            add_experts(tensors, layer, config)
    return dict(tensors)

"""Tiny configs of the families, and variants of them with other options."""

from checkpoints import make_config

SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}
SHORT_YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
SMALL = {"hidden_size": 96, "intermediate_size": 112}
SPARSE = SMALL | {"moe_intermediate_size": 40}
LATENT = SPARSE | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
}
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
GPT2 = make_config("gpt2", hidden_size=96, n_inner=112)
GEMMA = make_config("gemma3_text", **SMALL, head_dim=32, query_pre_attn_scalar=20)
GEMMA |= {"sliding_window": 19, "sliding_window_pattern": 2, "rope_local_base_freq": 200.0}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 3e4}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
STABLELM = make_config("stablelm", **SMALL, partial_rotary_factor=0.5)
# Experts stay in FP8 under block scales only if they fill whole blocks.
BLOCKS = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def with_every_expert(config):
    """So that rounding cannot change a route."""
    return config | {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}


def with_vision_tower(family, text):
    return {
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": family,
        "text_config": without(text, "architectures"),
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2},
    }


FAMILIES = {
    "llama": make_config(
        head_dim=64, rope_theta=500000.0, rope_scaling={"rope_type": "llama3"} | LLAMA3
    ),
    "llama_biases": make_config(attention_bias=True, mlp_bias=True, num_key_value_heads=None),
    "mistral": make_config("mistral", sliding_window=37, head_dim=40, num_key_value_heads=3),
    "qwen2": make_config(
        "qwen2",
        use_sliding_window=True,
        sliding_window=21,
        max_window_layers=2,
        rope_scaling={"type": "yarn"} | YARN,
    ),
    "qwen3": make_config("qwen3", tie_word_embeddings=True, num_key_value_heads=1),
    "mixtral": make_config(
        "mixtral", **SPARSE, num_local_experts=5, num_experts_per_tok=2, sliding_window=37
    ),
    "qwen2_moe": make_config(
        "qwen2_moe",
        **SPARSE,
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
        **SPARSE,
        num_experts=10,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        head_dim=24,
    ),
    "glm4_moe": make_config(
        "glm4_moe",
        **SPARSE,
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
        rope_scaling=SHORT_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek_v3": make_config(
        "deepseek_v3",
        **LATENT,
        q_lora_rank=56,
        n_shared_experts=1,
        n_group=4,
        topk_group=2,
        rope_scaling=SHORT_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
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
        hidden_size=96,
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
    "gpt2": GPT2 | {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": GEMMA | {"attention_bias": True, "final_logit_softcapping": 3.0},
    "stablelm": STABLELM | {"use_parallel_residual": True},
}
VARIANTS = {
    "gemma3": {"model_type": "gemma3", "text_config": GEMMA, "vision_config": TOWER},
    "stablelm_in_series": STABLELM | {"use_qkv_bias": True},
    "llama_default_epsilon": without(make_config(), "rms_norm_eps"),
    "mistral_no_window": make_config("mistral", sliding_window=None),
    "ministral": make_config(
        "ministral", head_dim=24, sliding_window=9, layer_types=[SLIDING, FULL, SLIDING]
    ),
    "qwen2_window_off": make_config("qwen2", sliding_window=21, max_window_layers=0),
    "qwen3_layer_types": make_config(
        "qwen3",
        head_dim=72,
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=16,
        layer_types=[SLIDING, SLIDING, FULL],
    ),
    "mixtral_defaults": without(FAMILIES["mixtral"], "rms_norm_eps", "sliding_window"),
    "qwen3_moe_every_other_layer": FAMILIES["qwen3_moe"]
    | {"decoder_sparse_step": 2, "norm_topk_prob": False, "attention_bias": True},
    "glm4_moe_groups_and_yarn": FAMILIES["glm4_moe"]
    | {"n_group": 3, "topk_group": 2, "use_qk_norm": False, "rope_scaling": SHORT_YARN},
    "deepseek_v2_groups": FAMILIES["deepseek_v2"]
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    | {"q_lora_rank": 32, "routed_scaling_factor": 4.0, "attention_bias": True},
    "deepseek_v3_halves": FAMILIES["deepseek_v3"]
    | {"rope_interleave": False, "rope_scaling": None, "norm_topk_prob": False},
    "mamba2_biases_and_limits": FAMILIES["mamba2"]
    | {"use_bias": True, "use_conv_bias": False, "time_step_limit": [0.2, 0.6]}
    | {"n_groups": 1, "tie_word_embeddings": True},
    "nemotron_h_biases": FAMILIES["nemotron_h"] | {"use_bias": True, "mlp_bias": True},
    "nemotron_3_without_latent": make_config("nemotron_h", **NEMOTRON_EXPERTS),
    "granite_dense_with_rope": FAMILIES["granite"]
    | {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True}
    | {"mamba_proj_bias": True, "mamba_n_groups": 2, "mamba_d_head": "auto"},
    "qwen3_5_text_alone": make_config("qwen3_5_text", **QWEN)
    | {"layer_types": None, "full_attention_interval": 3}
    | {"attention_bias": True, "tie_word_embeddings": True},
}

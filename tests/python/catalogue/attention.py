"""Families that differ from Llama in their attention, and in how they give positions."""

from checkpoints import make_config
from families import FULL, LATENT, SLIDING, SMALL, TOWER, without

TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.0, 3.0],
    "long_factor": [1.1, 2.0, 4.0, 7.0, 9.0, 12.0],
}
PHI3 = make_config("phi3", **SMALL, **TOKENS, partial_rotary_factor=0.75, rope_scaling=LONGROPE)
PHI3 |= {"original_max_position_embeddings": 2048, "sliding_window": 50, "rope_theta": 500.0}
# The temperature rises four times within the longer prompt.
WARMING = {
    "rope_type": "yarn",
    "rope_theta": 3e4,
    "factor": 128.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
    "llama_4_scaling_beta": 0.4,
}
OLMO = SMALL | TOKENS | {"attention_bias": True}
COHERE = SMALL | TOKENS | {"logit_scale": 0.7, "layer_norm_eps": 0.01, "attention_bias": True}


def with_own_keys(model_type, **settings):
    llamas = ("num_key_value_heads", "rms_norm_eps", "intermediate_size")
    return without(make_config(model_type, hidden_size=96), *llamas) | settings


CONFIGS = {
    "phi3": PHI3,
    "olmo2": make_config("olmo2", **OLMO, num_key_value_heads=1, rope_theta=500.0),
    "olmo3": make_config(
        "olmo3",
        **OLMO,
        sliding_window=19,
        layer_types=[SLIDING, FULL, SLIDING],
        rope_scaling={"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512},
    ),
    "smollm3": make_config(
        "smollm3",
        **SMALL | TOKENS,
        no_rope_layer_interval=2,
        use_sliding_window=True,
        sliding_window=19,
        attention_bias=True,
        mlp_bias=True,
    ),
    "ministral3": make_config(
        "ministral3", **SMALL, head_dim=32, sliding_window=70, rope_parameters=WARMING
    ),
    "mistral4": make_config(
        "deepseek_v3",
        **LATENT,
        q_lora_rank=40,
        n_group=3,
        topk_group=2,
        routed_scaling_factor=1.5,
        rope_parameters=WARMING,
    )
    | {"model_type": "mistral4", "architectures": ["Mistral4ForCausalLM"]},
    # Heads of 48, of which 10 rotate.
    "gpt_neox": with_own_keys(
        "gpt_neox",
        hidden_size=192,
        rotary_pct=0.22,
        num_attention_heads=4,
        intermediate_size=112,
        rotary_emb_base=300,
    ),
    "gpt_neox_in_turn": with_own_keys(
        "gpt_neox",
        intermediate_size=112,
        use_parallel_residual=False,
        attention_bias=False,
        rotary_pct=1.0,
        hidden_act="gelu_fast",
        layer_norm_eps=0.01,
    ),
    "bloom": with_own_keys("bloom", layer_norm_epsilon=0.01),
    "falcon": with_own_keys("falcon", ffn_hidden_size=112, rope_theta=500.0),
    "falcon_grouped": with_own_keys("falcon", new_decoder_architecture=True, num_kv_heads=2),
    "falcon_one_norm": with_own_keys(
        "falcon", new_decoder_architecture=True, num_kv_heads=3, num_ln_in_parallel_attn=1
    ),
    "falcon_alibi": with_own_keys(
        "falcon", alibi=True, multi_query=False, parallel_attn=False, bias=True, activation="relu"
    ),
    "mpt": with_own_keys("mpt", attn_config={"clip_qkv": 1.5, "softmax_scale": 0.4}),
    "cohere": make_config("cohere", **COHERE, use_qk_norm=True),
    "cohere2": make_config("cohere2", **COHERE, sliding_window=19, sliding_window_pattern=2),
    "stablelm_head_norms": make_config("stablelm", **SMALL, qk_layernorm=True),
    # As in OpenLLaMA-3B.
    "llama_heads_of_100": make_config(**SMALL, head_dim=100, num_attention_heads=4),
    "llama_proportional": make_config(
        **SMALL,
        rope_parameters={"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0},
    ),
}


def with_pixtral(text, **settings):
    return {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": without(text, "architectures"),
        "vision_config": TOWER | {"head_dim": 8, "image_size": 16, "patch_size": 8},
    } | settings


CONFIGS |= {
    "mistral3": with_pixtral(make_config("mistral", **SMALL, sliding_window=None)),
    "mistral3_ministral3": with_pixtral(CONFIGS["ministral3"], tie_word_embeddings=False),
    "mistral3_mistral4": with_pixtral(CONFIGS["mistral4"], tie_word_embeddings=False),
}

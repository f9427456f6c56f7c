"""The most served families with experts."""

from checkpoints import make_config
from families import FAMILIES, FULL, LLAMA3, SLIDING, SMALL, without

SIZES = SMALL | {"intermediate_size": 40, "num_hidden_layers": 2, "num_local_experts": 6}
GPT_OSS = make_config("gpt_oss", **SIZES, num_experts_per_tok=3, head_dim=32, sliding_window=19)
LLAMA4 = make_config(
    "llama4_text",
    **SIZES,
    intermediate_size_mlp=72,
    head_dim=32,
    num_experts_per_tok=1,
    attention_chunk_size=32,
    no_rope_layers=[],
    no_rope_layer_interval=2,
    floor_scale=25,
    attn_scale=0.6,
    rope_scaling={"rope_type": "llama3"} | LLAMA3,
)
GRANITE = SIZES | {"num_experts_per_tok": 2, "attention_multiplier": 0.15, "logits_scaling": 1.5}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.4}
KIMI = FAMILIES["deepseek_v3"] | {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 1}

CONFIGS = {
    "gpt_oss": GPT_OSS | {"swiglu_limit": 1.5, "swiglu_alpha": 1.2},
    "gpt_oss_plain_rope": without(GPT_OSS, "sliding_window")
    | {"layer_types": [FULL, SLIDING], "attention_bias": False}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "llama4_text": LLAMA4,
    "llama4_text_listed_layers": LLAMA4
    | {"no_rope_layers": [0, 1], "layer_types": ["chunked_attention", FULL], "moe_layers": [0]}
    | {"num_experts_per_tok": 2, "use_qk_norm": False, "attn_temperature_tuning": False}
    | {"attention_bias": True, "hidden_act": "gelu"},
    "llama4": {
        "architectures": ["Llama4ForConditionalGeneration"],
        "model_type": "llama4",
        "text_config": without(LLAMA4, "architectures") | {"interleave_moe_layer_step": 2},
        "vision_config": TOWER,
    },
    "kimi_k25": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": KIMI | {"model_type": "kimi_k2"},
        "vision_config": TOWER,
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
    "minimax_m2": make_config(
        "minimax_m2", **SIZES, num_experts_per_tok=3, head_dim=32, rotary_dim=16
    ),
    "granitemoe": make_config("granitemoe", **GRANITE, tie_word_embeddings=True),
    "granitemoeshared": make_config(
        "granitemoeshared", **GRANITE, shared_intermediate_size=72, attention_bias=True
    ),
}

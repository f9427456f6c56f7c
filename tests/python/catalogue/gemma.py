from checkpoints import VOCAB, make_config
from families import FULL, SLIDING, SMALL

GEMMA = SMALL | {"head_dim": 32, "attention_bias": True}
GEMMA_2 = GEMMA | {
    "query_pre_attn_scalar": 3,
    "sliding_window": 19,
    "attn_logit_softcapping": 4.0,
    "final_logit_softcapping": 3.0,
    "rope_theta": 300.0,
}
GEMMA_4 = GEMMA | {
    "global_head_dim": 64,
    "sliding_window": 19,
    "layer_types": [SLIDING, FULL, SLIDING],  # the last is taken to be full
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 200.0},
        FULL: {"rope_type": "proportional", "rope_theta": 3e4, "partial_rotary_factor": 0.5},
    },
}
WITH_EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
# As in E2B.
WITH_SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCAB,
    "rope_parameters": None,
    "attention_bias": False,
}
UNIFIED = make_config("gemma4_unified_text", **GEMMA_4, attention_k_eq_v=True)


def wrapped(model_type, text):
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": None,
        "audio_config": None,
    }


CONFIGS = {
    "gemma": make_config("gemma", **GEMMA, hidden_act="gelu"),
    "gemma2": make_config("gemma2", **GEMMA_2),
    "vaultgemma": make_config("vaultgemma", **GEMMA_2 | {"final_logit_softcapping": None}),
    "gemma4": wrapped("gemma4", make_config("gemma4_text", **GEMMA_4 | WITH_EXPERTS)),
    "gemma4_text": make_config("gemma4_text", **GEMMA_4 | WITH_SHARING),
    "gemma4_unified": wrapped("gemma4_unified", UNIFIED | {"global_head_dim": 512}),
    "gemma4_unified_text": UNIFIED | {"attention_k_eq_v": False, "num_global_key_value_heads": 1},
}

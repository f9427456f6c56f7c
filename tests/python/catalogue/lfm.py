from checkpoints import make_config
from families import FULL, SLIDING, SMALL

LFM = SMALL | {"norm_eps": 0.02, "rope_theta": 300.0}

CONFIGS = {
    "lfm2": make_config("lfm2", **LFM, full_attn_idxs=[1], conv_bias=True, tie_embedding=False)
    | {"block_ff_dim": 160, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 24},
    "lfm2_moe": make_config("lfm2_moe", **LFM, layer_types=["conv", FULL, "conv"], conv_L_cache=4)
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": make_config("lfm3", **SMALL, head_dim=32, layer_types=[SLIDING, "conv", FULL])
    | {"sliding_window": 19, "attention_bias": True, "pad_token_id": 0}
    | {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 200.0},
            FULL: {"rope_type": "proportional", "rope_theta": 3e4, "partial_rotary_factor": 0.5},
        }
    },
}

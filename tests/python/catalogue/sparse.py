"""The many families with experts that are each a few changes to another."""

from catalogue.dense import MULTIPLIERS, QWEN_TOWER_2_5, QWEN_TOWER_3, SECTIONS, wrapped
from checkpoints import VOCAB, make_config
from families import FULL, LATENT, SHORT_YARN, SLIDING, SPARSE, TOWER, without

BASE = SPARSE | {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
BASE |= {"num_experts_per_tok": 3, "hidden_act": "gelu_pytorch_tanh", "rope_theta": 700.0}
GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
GROUPED = GROUPS | {"n_routed_experts": 9, "n_shared_experts": 2}
WINDOWS = {"sliding_window": 19, "layer_types": [SLIDING, FULL, SLIDING], "head_dim": 32}
KINDS = {"mlp_layer_types": ["sparse", "dense", "sparse"]}
ROPES = {
    FULL: {"rope_type": "yarn", "rope_theta": 3e4} | without(SHORT_YARN, "type"),
    SLIDING: {"rope_type": "default", "rope_theta": 200.0},
}
PARTIAL_ROPES = ROPES | {FULL: ROPES[FULL] | {"partial_rotary_factor": 0.5}}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.0, 3.0, 3.0, 4.0],
    "long_factor": [1.1, 2.0, 4.0, 7.0, 9.0, 12.0, 13.0, 14.0],
    "short_mscale": 1.3,
    "long_mscale": 1.6,
    "original_max_position_embeddings": 2048,
}


def sparse(model_type, *parts, lacks=(), **settings):
    for part in reversed(parts):
        settings = part | settings
    return without(make_config(model_type, **BASE | settings), *lacks)


SMALL_TOWER = TOWER | {"image_size": 16, "patch_size": 8}
OTHER_KEYS = ("num_experts_per_tok", "moe_intermediate_size")
NARROW = {"intermediate_size": 40}
ARIA = sparse("aria_text", NARROW, lacks=OTHER_KEYS, moe_num_experts=6, moe_topk=3)
COHERE = sparse("cohere2_moe", NARROW, head_dim=32, sliding_window=19, logit_scale=0.7)
COHERE |= {"num_experts": 6, "num_shared_experts": 2, "sliding_window_pattern": 2}

CONFIGS = {
    "afmoe": sparse(
        "afmoe",
        head_dim=32,
        num_experts=7,
        num_shared_experts=1,
        num_dense_layers=2,
        route_scale=1.7,
        global_attn_every_n_layers=2,
        sliding_window=19,
        mup_enabled=True,
        attention_bias=True,
    ),
    "aria": wrapped(
        "aria",
        ARIA,
        SMALL_TOWER | {"model_type": "idefics3_vision"},
        projector_patch_to_query_dict={"4": 2},
    ),
    "aria_text": ARIA | {"moe_num_shared_experts": 1, "attention_bias": True, "mlp_bias": True},
    "axk1": sparse(
        "axk1", LATENT, GROUPED, q_lora_rank=40, first_k_dense_replace=0, moe_layer_freq=2
    ),
    "cohere2_moe": COHERE
    | {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 72, "attention_bias": True}
    | {"expert_selection_fn": "sigmoid", "norm_topk_prob": False},
    "cohere2_vision": wrapped(
        "cohere2_vision",
        # transformers' wrapper forgets the logits' scale.
        without(COHERE, "rms_norm_eps")
        | {"logit_scale": 1.0, "layer_norm_eps": 0.01, "shared_expert_combination_strategy": "sum"},
        SMALL_TOWER | {"model_type": "siglip_vision_model"},
        alignment_intermediate_size=8,
    ),
    "dbrx": {
        "architectures": ["DbrxForCausalLM"],
        "model_type": "dbrx",
        "vocab_size": VOCAB,
        "d_model": 96,
        "n_heads": 6,
        "n_layers": 3,
        "max_seq_len": 4096,
        "rope_theta": 700.0,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 700.0},
        "ffn_config": {
            "ffn_hidden_size": 40,
            "moe_num_experts": 6,
            "moe_top_k": 3,
            "ffn_act_fn": {"name": "gelu"},
        },
    },
    "dots1": sparse(
        "dots1",
        GROUPED,
        first_k_dense_replace=1,
        sliding_window=19,
        max_window_layers=1,
        scoring_func="noaux_tc",
        attention_bias=True,
    ),
    "ernie4_5_moe": sparse(
        "ernie4_5_moe",
        lacks=["num_experts_per_tok"],
        num_hidden_layers=4,
        moe_num_experts=7,
        moe_k=3,
        moe_num_shared_experts=1,
        moe_layer_start_index=0,
        moe_layer_end_index=2,
        moe_layer_interval=2,
        use_bias=True,
    ),
    "exaone_moe": sparse(
        "exaone_moe",
        GROUPS,
        num_experts=9,
        num_shared_experts=2,
        sliding_window=19,
        sliding_window_pattern=2,
    ),
    "flex_olmo": sparse("flex_olmo", NARROW, num_experts=6, attention_bias=True),
    "flint": sparse(
        "flint",
        WINDOWS,
        num_experts=7,
        shared_expert_intermediate_size=72,
        mlp_only_layers=[1],
        attention_bias=True,
    ),
    "glm4_moe_lite": sparse(
        "glm4_moe_lite", LATENT, GROUPED, KINDS, q_lora_rank=40, rope_interleave=False
    ),
    "glm4v_moe": wrapped(
        "glm4v_moe",
        sparse(
            "glm4_moe",
            GROUPED,
            lacks=["model_type"],
            head_dim=32,
            rope_scaling={"rope_type": "default", "mrope_section": [2, 3, 3]},
        ),
        QWEN_TOWER_2_5 | {"image_size": 8},
    ),
    "granitemoe_swa": sparse(
        "granitemoe_swa",
        NARROW,
        MULTIPLIERS,
        num_local_experts=6,
        shared_intermediate_size=72,
        sliding_window=19,
        layer_rope_theta=[0, 700.0, 90.0],
        attention_bias=True,
    ),
    "hunyuan_v1_moe": sparse(
        "hunyuan_v1_moe",
        NARROW,
        lacks=OTHER_KEYS,
        num_experts=6,
        moe_topk=[3, 3, 3],
        head_dim=32,
        attention_bias=True,
        rope_scaling={"type": "dynamic", "alpha": 50.0, "factor": 1.0},
    ),
    "hy_v3": sparse(
        "hy_v3",
        KINDS,
        head_dim=32,
        num_experts=7,
        num_shared_experts=2,
        router_scaling_factor=1.7,
        attention_bias=True,
        mlp_bias=True,
    ),
    "kolibri1": sparse(
        "kolibri1",
        WINDOWS,
        lacks=["intermediate_size"],
        num_experts=7,
        shared_expert_intermediate_size=72,
    ),
    "laguna": sparse(
        "laguna",
        WINDOWS,
        KINDS,
        lacks=["rope_theta"],
        rope_parameters=PARTIAL_ROPES,
        num_attention_heads_per_layer=[8, 6, 4],
        num_experts=7,
        shared_expert_intermediate_size=72,
        moe_routed_scaling_factor=1.7,
        moe_router_logit_softcapping=2.0,
        attention_bias=True,
    ),
    "mellum": sparse(
        "mellum",
        WINDOWS,
        KINDS,
        lacks=["rope_theta"],
        rope_parameters=ROPES,
        num_experts=7,
        norm_topk_prob=False,
        attention_bias=True,
    ),
    "mimo_v2_flash": sparse(
        "mimo_v2_flash",
        GROUPS,
        lacks=["rope_theta"],
        rope_parameters=PARTIAL_ROPES,
        n_routed_experts=9,
        num_attention_heads=8,
        head_dim=48,
        v_head_dim=32,
        sliding_window_size=18,
        attention_value_scale=0.6,
        attention_bias=True,
    ),
    "minicpm5_moe": sparse(
        "minicpm5_moe", GROUPED, head_dim=32, first_k_dense_replace=2, attention_bias=True
    ),
    "olmoe": sparse(
        "olmoe", NARROW, num_experts=6, norm_topk_prob=True, clip_qkv=1.5, attention_bias=True
    ),
    "param2moe": sparse("param2moe", n_routed_experts=7, head_dim=32, use_qk_norm=False),
    "phimoe": sparse(
        "phimoe",
        NARROW,
        num_local_experts=6,
        num_experts_per_tok=2,
        router_jitter_noise=0.2,
        rope_scaling=LONGROPE,
        sliding_window=50,
        attention_bias=True,
        lm_head_bias=True,
    ),
    "qwen3_vl_moe": wrapped(
        "qwen3_vl_moe",
        sparse(
            "qwen3_moe",
            lacks=["model_type"],
            num_experts=7,
            mlp_only_layers=[1],
            head_dim=32,
            rope_scaling=SECTIONS,
            attention_bias=True,
        ),
        QWEN_TOWER_3,
    ),
    "sarvam_mla": sparse(
        "sarvam_mla",
        LATENT,
        GROUPS,
        lacks=["n_routed_experts"],
        architectures=["SarvamMLAForCausalLM"],
        num_experts=9,
        num_shared_experts=2,
        head_dim=64,
        rope_scaling=SHORT_YARN | {"type": "deepseek_yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "sarvam_moe": sparse(
        "sarvam_moe",
        GROUPS,
        architectures=["SarvamMoEForCausalLM"],
        num_experts=9,
        num_shared_experts=2,
        head_dim=32,
        use_qkv_bias=True,
        partial_rotary_factor=0.5,
    ),
    "solar_open": sparse(
        "solar_open",
        GROUPED,
        lacks=["intermediate_size"],
        head_dim=32,
        norm_topk_prob=False,
        attention_bias=True,
    ),
}

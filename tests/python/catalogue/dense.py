"""The families without experts that have no module of their own."""

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from checkpoints import VOCAB, make_config
from families import FULL, LLAMA3, SLIDING, SMALL, TOWER, YARN, without


def tiny(model_type, **settings):
    usual = SMALL | {"num_hidden_layers": 2, "max_position_embeddings": 2048}
    usual |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return make_config(model_type, **usual | settings)


def with_layer_norm(model_type, epsilon_key="layer_norm_eps", **settings):
    return without(tiny(model_type, **settings), "rms_norm_eps") | {epsilon_key: 0.01}


def without_gqa(config):
    return without(config, "num_key_value_heads", "rms_norm_eps")


def with_gpt_keys(model_type, **settings):
    usual = {"vocab_size": VOCAB, "n_embd": 96, "n_layer": 2, "n_head": 6, "n_positions": 2048}
    usual |= {"layer_norm_epsilon": 0.01, "bos_token_id": 1, "eos_token_id": 2}
    names = {key: tiny(model_type)[key] for key in ("model_type", "architectures")}
    return names | usual | settings


def wrapped(model_type, text, tower=TOWER, **settings):
    return {
        "architectures": [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]],
        "model_type": model_type,
        "text_config": without(text, "architectures"),
        "vision_config": tower,
    } | settings


BIASES = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
SCALED = {"rope_theta": 3e4, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}
MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
SQUARE_TOWER = TOWER | {"image_size": 8, "patch_size": 2}
OPT = without(without_gqa(tiny("opt", ffn_dim=112)), "intermediate_size")
# With the keys and the class that are published, which are not those that transformers saves.
EXAONE = without(tiny("exaone", **SCALED, **BIASES), "num_hidden_layers", "rms_norm_eps")
EXAONE |= {"num_layers": 2, "layer_norm_epsilon": 0.01, "activation_function": "gelu"}
EXAONE |= {"architectures": ["ExaoneForCausalLM"]}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 48, "q_lora_rank": 40}
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16}
GPT_NEO = without(with_gpt_keys("gpt_neo"), "n_embd", "n_layer", "n_head", "n_positions")
GPT_NEO |= {"hidden_size": 96, "num_layers": 3, "num_heads": 6, "window_size": 19}
GPT_NEO |= {"attention_types": [[["global"], 1], [["local"], 2]]}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_TOWER_2_5 = QWEN_TOWER | {"intermediate_size": 8, "out_hidden_size": 96}
QWEN_TOWER_3 = QWEN_TOWER_2_5 | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}
QWEN_TEXT = without(tiny("qwen2"), "model_type", "architectures")
QWEN_TEXT |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
QWEN_WINDOWS = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
SECTIONS = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}

CONFIGS = {
    "apertus": tiny("apertus", attention_bias=True),
    "arcee": tiny("arcee", **BIASES, head_dim=32, rope_scaling={"rope_type": "yarn"} | YARN),
    "biogpt": without_gqa(tiny("biogpt")),
    "codegen": with_gpt_keys("codegen", n_head=8, n_embd=128, rotary_dim=8, n_inner=112),
    "cwm": tiny("cwm", head_dim=32, sliding_window=19, mlp_bias=True),
    "ernie4_5": tiny("ernie4_5", head_dim=32, use_bias=True),
    "exaone": EXAONE,
    "exaone4": tiny("exaone4", **SCALED, sliding_window=19, sliding_window_pattern=2),
    "exaone4_without_windows": tiny(
        "exaone4", **TIED, head_dim=32, sliding_window=None, layer_types=[FULL, FULL]
    ),
    "glm": tiny("glm", head_dim=32),
    "glm4": tiny("glm4", head_dim=32, attention_bias=False, partial_rotary_factor=0.75),
    "gpt-sw3": with_gpt_keys("gpt-sw3", activation_function="gelu"),
    "gpt_bigcode": with_gpt_keys("gpt_bigcode", n_inner=112),
    "gpt_neo": GPT_NEO,
    "gptj": with_gpt_keys("gptj", rotary_dim=8),
    "granite": tiny("granite", **MULTIPLIERS, **BIASES, **TIED, rope_theta=1e7),
    "granite_swa": tiny(
        "granite_swa",
        **MULTIPLIERS,
        **BIASES,
        num_hidden_layers=3,
        sliding_window=19,
        layer_types=[SLIDING, FULL, SLIDING],
        layer_rope_theta=[300.0, 0, 1e5],
    ),
    "helium": tiny("helium", **BIASES, head_dim=16),
    "hunyuan_v1_dense": tiny(
        "hunyuan_v1_dense",
        head_dim=32,
        attention_bias=True,
        rope_scaling={"type": "dynamic", "alpha": 50.0, "factor": 1.0},
    ),
    "hyperclovax": tiny("hyperclovax", **MULTIPLIERS, **BIASES),
    "idefics3": wrapped("idefics3", tiny("llama"), SQUARE_TOWER),
    "internlm3": tiny("internlm3", head_dim=32, qkv_bias=True, bias=True),
    "internvl": wrapped("internvl", tiny("qwen3", head_dim=32)),
    "iquestcoder": tiny("iquestcoder", **BIASES, head_dim=32),
    "jais2": with_layer_norm("jais2", mlp_bias=False),
    "llava": wrapped("llava", tiny("llama", **SCALED)),
    "llava_next": wrapped("llava_next", tiny("mistral", sliding_window=19)),
    "llava_onevision": wrapped("llava_onevision", tiny("qwen2", **TIED)),
    "minicpm3": tiny("minicpm3", **LATENT, scale_emb=3, scale_depth=0.9, dim_model_base=64),
    "nanochat": tiny("nanochat", final_logit_softcapping=3.0, attention_bias=True),
    "nemotron": with_layer_norm("nemotron", "norm_eps", **BIASES, head_dim=32),
    "olmo": without(tiny("olmo", clip_qkv=1.5, attention_bias=True), "rms_norm_eps"),
    "openai-gpt": with_gpt_keys("openai-gpt"),
    "opt": OPT,
    "opt_350m": OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 48},
    "persimmon": without_gqa(with_layer_norm("persimmon", rope_theta=25000.0)),
    "phi": with_layer_norm("phi", qk_layernorm=True, partial_rotary_factor=0.25),
    "qwen2_5_vl": wrapped("qwen2_5_vl", QWEN_TEXT | QWEN_WINDOWS, QWEN_TOWER_2_5),
    # With the text model's keys at the top, as published.
    "qwen2_vl": without(wrapped("qwen2_vl", {}, QWEN_TOWER | {"embed_dim": 16}), "text_config")
    | QWEN_TEXT
    | TIED,
    "qwen3_vl": wrapped(
        "qwen3_vl", QWEN_TEXT | {"head_dim": 32, "rope_scaling": SECTIONS}, QWEN_TOWER_3, **TIED
    ),
    "seed_oss": tiny("seed_oss", head_dim=32, attention_out_bias=True, mlp_bias=True),
    "smolvlm": wrapped("smolvlm", tiny("llama", **TIED), SQUARE_TOWER, **TIED),
    "starcoder2": with_layer_norm("starcoder2", "norm_epsilon", sliding_window=19),
    # transformers would zero a padding token's row while it loads.
    "youtu": tiny("youtu", **LATENT, pad_token_id=None, v_head_dim=40, attention_bias=True),
}

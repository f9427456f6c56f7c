"""Shapes of well-known models, to measure on random weights without downloading anything."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _shape(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
    }


def _encoder(hidden: int, layers: int, architecture: str, model_type: str) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
        "hidden_act": "gelu",
        "torch_dtype": "float16",
    }


def _llama3(rope_factor: float) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "eos_token_id": 128001,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


_TIED = {"tie_word_embeddings": True}
_QWEN = {"eos_token_id": 151645, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
_QWEN2 = _QWEN | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}
_QWEN3 = _QWEN | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "head_dim": 128,
}
_SMOLLM2 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "eos_token_id": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
}
_MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "vocab_size": 32000,
    "eos_token_id": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN3_MOE = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_DEEPSEEK_V2_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "eos_token_id": 100001,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 40.0,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096,
    },
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
}
_NEMOTRON_NANO = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "eos_token_id": 2,
    "max_position_embeddings": 131072,
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 80,
    "n_groups": 8,
    "ssm_state_size": 128,
}
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "eos_token_id": 248044,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_AWQ = {
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "eos_token_id": 200002,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "head_dim": 64,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
_GEMMA = _TIED | {"eos_token_id": 1, "max_position_embeddings": 131072, "sliding_window": 1024}
_GEMMA3 = _GEMMA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4_MOE = _GEMMA | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "top_k_experts": 8,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": _shape(2880, 2880, 24, 64, 8) | _GPT_OSS | {"num_local_experts": 32},
    "gpt-oss-120b": _shape(2880, 2880, 36, 64, 8) | _GPT_OSS | {"num_local_experts": 128},
    "llama-3.1-8b": _shape(4096, 14336, 32, 32, 8) | _llama3(8.0),
    "llama-3.1-70b": _shape(8192, 28672, 80, 64, 8) | _llama3(8.0),
    "llama-3.2-1b": _shape(2048, 8192, 16, 32, 8) | _llama3(32.0) | _TIED,
    "llama-3.2-3b": _shape(3072, 8192, 28, 24, 8) | _llama3(32.0) | _TIED,
    "mixtral-8x7b": _shape(4096, 14336, 32, 32, 8) | _MIXTRAL,
    "deepseek-v2-lite": _shape(2048, 10944, 27, 16, 16) | _DEEPSEEK_V2_LITE,
    "gemma-3-27b": _shape(5376, 21504, 62, 32, 16) | _GEMMA3,
    "gemma-4-26b-a4b": _shape(2816, 2112, 30, 16, 8) | _GEMMA4_MOE,
    "nemotron-nano-9b-v2": _shape(4480, 15680, 56, 40, 8) | _NEMOTRON_NANO,
    "qwen2.5-7b": _shape(3584, 18944, 28, 28, 4) | _QWEN2,
    "qwen3-0.6b": _shape(1024, 3072, 28, 16, 8) | _QWEN3 | _TIED,
    "qwen3-8b": _shape(4096, 12288, 36, 32, 8) | _QWEN3,
    "qwen3-30b-a3b": _shape(2048, 6144, 48, 32, 4) | _QWEN3_MOE,
    "qwen3-32b": _shape(5120, 25600, 64, 64, 8) | _QWEN3,
    "qwen3-32b-awq": _shape(5120, 25600, 64, 64, 8) | _QWEN3 | _AWQ,
    "qwen3.5-27b": _shape(5120, 17408, 64, 24, 4) | _QWEN3_5,
    "smollm2-135m": _shape(576, 1536, 30, 9, 3) | _SMOLLM2 | _TIED,
}
ENCODERS: dict[str, dict[str, Any]] = {
    "bert-base": _encoder(768, 12, "BertModel", "bert")
    | {"vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2}
    | {"layer_norm_eps": 1e-12, "pad_token_id": 0},
    "xlm-roberta-large": _encoder(1024, 24, "XLMRobertaModel", "xlm-roberta")
    | {"vocab_size": 250002, "max_position_embeddings": 514, "type_vocab_size": 1}
    | {"layer_norm_eps": 1e-5, "pad_token_id": 1},
}
SHAPES = CONFIGS | ENCODERS
# As ModelOpt exports it: static per-tensor scales, an FP8 KV cache and a BF16 output head.
_FP8 = {
    "producer": {"name": "modelopt"},
    "quantization": {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["lm_head"],
    },
}


def is_preset(name: str) -> bool:
    """A folder of the same name comes first."""
    config = SHAPES.get(name.lower().removesuffix("-fp8"))
    twice = name.lower().endswith("-fp8") and "quantization_config" in (config or {})
    return config is not None and not twice and not Path(name).exists()


@contextlib.contextmanager
def preset_folder(name: str) -> Iterator[Path]:
    """A checkpoint without weights, for `load_format="dummy"`. 16-bit ones can end in -fp8."""
    name = name.lower()
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_text(json.dumps(SHAPES[name.removesuffix("-fp8")]))
        if name.endswith("-fp8"):
            (folder / "hf_quant_config.json").write_text(json.dumps(_FP8))
        yield folder

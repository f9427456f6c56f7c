"""Real architectures under a model type that nothing knows, for docs/examples/specs."""

import json
from pathlib import Path

import torch

from checkpoints import VOCAB, make_config, make_tensors, write_checkpoint
from families import SMALL, YARN, without

SPECS = Path(__file__).parents[2] / "docs/examples/specs"
CONFIGS = {
    "olmo2": make_config("olmo2", **SMALL, rope_scaling={"rope_type": "yarn"} | YARN),
    "gemma2": make_config("gemma2", **SMALL, head_dim=24, query_pre_attn_scalar=10)
    | {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 19}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt_neox": without(make_config("gpt_neox", **SMALL), "rms_norm_eps", "num_key_value_heads")
    | {"hidden_act": "gelu", "layer_norm_eps": 0.02, "rotary_pct": 0.5, "rotary_emb_base": 500},
    "minimax_m2": make_config("minimax_m2", **SMALL, head_dim=32, rope_theta=3000.0)
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "partial_rotary_factor": 0.5},
    "bloom": {"model_type": "bloom", "vocab_size": VOCAB, "hidden_size": 96}
    | {"n_layer": 2, "n_head": 6, "layer_norm_epsilon": 0.02},
    "internlm2": make_config(**SMALL, rope_theta=1e6, hidden_act="silu"),
}
_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


def as_internlm2(config, tensors):
    """Its code is not in transformers. It is Llama, with each KV head stored after its queries."""
    groups, hidden = config["num_key_value_heads"], config["hidden_size"]
    tensors = dict(tensors)
    for layer in range(config["num_hidden_layers"]):
        parts = [tensors.pop(f"model.layers.{layer}.self_attn.{x}_proj.weight") for x in "qkv"]
        fused = torch.cat([part.view(groups, -1, hidden) for part in parts], dim=1)
        tensors[f"model.layers.{layer}.attention.wqkv.weight"] = fused.view(-1, hidden)
    for old, new in _INTERNLM2_NAMES.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    own = {"bias": False, "attn_implementation": "eager", "pretraining_tp": 1, "pad_token_id": 2}
    return config | own | {"auto_map": {"AutoConfig": "absent.Config"}}, tensors


def write_pair(folder, name):
    """The model for transformers, and the same under an unknown type."""
    config, tensors = CONFIGS[name], make_tensors(CONFIGS[name])
    known = write_checkpoint(folder / "known", config, tensors)
    if name == "internlm2":
        config, tensors = as_internlm2(config, tensors)
    config = config | {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    return known, write_checkpoint(folder / "novel", config, tensors)


def change_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))

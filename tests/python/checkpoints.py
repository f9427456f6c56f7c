"""Tiny checkpoints of every family. Their weights are large enough that any mistake shows."""

import json

import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
BLOCK = 128
VOCAB = 211
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}


def make_config(model_type="llama", **settings):
    return {
        "architectures": [ARCHITECTURES[model_type]],
        "model_type": model_type,
        "vocab_size": VOCAB,
        "hidden_size": 144,
        "intermediate_size": 208,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 0.01,
    } | settings


class Tensors(dict):
    """Values that BF16 and FP16 both hold, so that every type runs the same model."""

    def __init__(self):
        self.random = torch.Generator().manual_seed(1)

    def add(self, name, shape, mean, deviation):
        values = mean + deviation * torch.randn(shape, generator=self.random)
        self[name] = values.bfloat16().half().float()

    def norm(self, module, size):
        self.add(f"{module}.weight", (size,), 1, 0.3)

    def linear(self, module, outputs, inputs, bias=False):
        self.add(f"{module}.weight", (outputs, inputs), 0, 1.2 * inputs**-0.5)
        if bias:
            self.add(f"{module}.bias", (outputs,), 0, 0.5)

    def mlp(self, module, hidden, width, names=("gate_proj", "up_proj", "down_proj")):
        self.linear(f"{module}.{names[0]}", width, hidden)
        self.linear(f"{module}.{names[1]}", width, hidden)
        self.linear(f"{module}.{names[2]}", hidden, width)


def make_tensors(config):
    tensors = Tensors()
    family, hidden, width = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"] or heads
    head_dim = config.get("head_dim", 128 if family == "qwen3" else hidden // heads)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    tensors.add("model.embed_tokens.weight", (VOCAB, hidden), 0, 0.2)
    tensors.norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        tensors.linear("lm_head", VOCAB, hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        for name, count in [("q", heads), ("k", kv_heads), ("v", kv_heads)]:
            bias = attention_bias or family == "qwen2"
            tensors.linear(f"{layer}.self_attn.{name}_proj", count * head_dim, hidden, bias)
            if family == "qwen3" and name != "v":
                tensors.add(f"{layer}.self_attn.{name}_norm.weight", (head_dim,), 1.2, 0.3)
        tensors.linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, attention_bias)
        tensors.linear(f"{layer}.mlp.gate_proj", width, hidden, mlp_bias)
        tensors.linear(f"{layer}.mlp.up_proj", width, hidden, mlp_bias)
        tensors.linear(f"{layer}.mlp.down_proj", hidden, width, mlp_bias)
    return dict(tensors)


def write_checkpoint(folder, config, tensors=None, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = make_tensors(config) if tensors is None else tensors
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    # Dealt like cards, so that the parts of a fused layer lie in different files.
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensors[name] for name in tensors if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def to_fp8(values, scale):
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def largest_over_448(matrix, height, width):
    """A scale for each tile of this size; tiles at the edges may be partial."""
    tiles = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)
    return tiles[0] / FP8_MAX


def spread(scales, height, width, like):
    """Each value's scale."""
    repeated = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return repeated[: like.shape[0], : like.shape[1]]

"""Tiny checkpoints of every family. Their weights are large enough that any mistake shows."""

import copy
import itertools
import json
import tempfile

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB = 211
SHARDS = [f"model-{index}.safetensors" for index in range(3)]
# Means and deviations, by the end of a tensor's name. The first that fits counts.
DISTRIBUTIONS = {
    ("embed_tokens.weight", "embeddings.weight"): (0, 0.2),
    "conv1d.weight": (0, 0.5),
    "dt_bias": (-1, 0.5),
    "e_score_correction_bias": (0, 0.15),
    "bias": (0, 0.5),
}


def make_config(model_type="llama", **settings):
    return {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]],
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


def model_class(model_type):
    """transformers has no class for the text alone of some models with a vision tower."""
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


class Tensors(dict):
    """Values that BF16 and FP16 both hold, so that every type runs the same model."""

    def __init__(self):
        self.random = torch.Generator().manual_seed(1)

    def add(self, name, shape, mean, deviation):
        values = mean + deviation * torch.randn(shape, generator=self.random)
        self[name] = values.bfloat16().half().float()

    def norm(self, module, size):
        self.add(f"{module}.weight", (size,), 1, 0.3)

    def linear(self, module, outputs, inputs):
        self.add(f"{module}.weight", (outputs, inputs), 0, 1.2 * inputs**-0.5)


def distribution(name, initial):
    if name.endswith("A_log"):
        # The slowest head remembers hundreds of tokens, and the fastest about one.
        return torch.linspace(-5, 0.5, len(initial)), 0.1
    # A norm's weight stays around its initial value, which is 0 where the family adds 1 to it.
    usual = (initial, 0.3) if initial.ndim <= 1 else (0, 1.2 * initial.shape[-1] ** -0.5)
    return next((own for end, own in DISTRIBUTIONS.items() if name.endswith(end)), usual)


def make_tensors(config, published_names=True):
    """What transformers saves for this config, with new values. Its own names stack the experts."""
    if config["model_type"] in ("qwen3_5", "qwen3_5_moe"):  # published with stacked experts
        inner = make_tensors(config["text_config"], published_names=False).items()
        tower = {"model.visual.merger.norm.weight": torch.ones(16)}
        return tower | {name.replace("model.", "model.language_model."): it for name, it in inner}
    loaded = AutoConfig.for_model(**copy.deepcopy(config))
    model = model_class(config["model_type"]).from_config(loaded)
    tensors = Tensors()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=published_names)
        for name, initial in sorted(load_file(f"{folder}/model.safetensors").items()):
            tensors.add(name, initial.shape, *distribution(name, initial))
    return dict(tensors)


def write_checkpoint(folder, config, tensors=None, shards=("model.safetensors",)):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = make_tensors(config) if tensors is None else tensors
    # Dealt like cards, so that the parts of a fused layer lie in different files.
    files = dict(zip(tensors, itertools.cycle(shards)))
    for file in shards:
        part = {name: tensors[name] for name in tensors if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    if len(shards) > 1:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_in_bf16(folder, config):
    """As models are published, so that what is kept in FP32 is converted while it loads."""
    tensors = {name: values.bfloat16() for name, values in make_tensors(config).items()}
    return write_checkpoint(folder, config, tensors)


def save_adapter(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    tensors = {name: torch.as_tensor(it).float().contiguous() for name, it in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder

"""Draft heads in PyTorch: Eagle3 from its formulas, and MTP from transformers' layer.

A head has `first_states(target's outputs)`, and maps (next tokens, states) to (logits, the states
that it feeds back). `tokens` gives the target's id for each logit.
"""

from types import SimpleNamespace

import torch
from torch.nn import functional
from transformers.modeling_layers import MtpLayer, MtpModel

from checkpoints import Tensors


def make_eagle3_tensors(
    sizes, *, target_hidden, aux_layers=3, first="midlayer", own_embedding=False
):
    """`sizes` is a flat config. Tokens outside the draft vocabulary are spread at random."""
    tensors, hidden = Tensors(), sizes["hidden_size"]
    size = sizes.get("head_dim", hidden // sizes["num_attention_heads"])
    queries, kv = size * sizes["num_attention_heads"], size * sizes["num_key_value_heads"]
    tensors.linear("fc", hidden, aux_layers * target_hidden)
    if sizes.get("norm_before_fc"):
        tensors.norm("input_norm", aux_layers * target_hidden)
    for aux in range(aux_layers if sizes.get("fc_norm") else 0):
        tensors.norm(f"fc_norm.{aux}", target_hidden)
    tensors.norm(f"{first}.hidden_norm", hidden)
    for index in range(sizes["num_hidden_layers"]):
        layer, inputs = (f"layers.{index}", hidden) if index else (first, 2 * hidden)
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        for name, outputs in [("q", queries), ("k", kv), ("v", kv)]:
            tensors.linear(f"{layer}.self_attn.{name}_proj", outputs, inputs)
            if sizes["model_type"] == "qwen3" and name != "v":
                tensors.norm(f"{layer}.self_attn.{name}_norm", size)
        tensors.linear(f"{layer}.self_attn.o_proj", hidden, queries)
        for name in ("gate", "up"):
            tensors.linear(f"{layer}.mlp.{name}_proj", sizes["intermediate_size"], hidden)
        tensors.linear(f"{layer}.mlp.down_proj", hidden, sizes["intermediate_size"])
    tensors.norm("norm", hidden)
    vocab, choices = sizes["vocab_size"], sizes["draft_vocab_size"]
    tensors.linear("lm_head", choices, hidden)
    if own_embedding:
        tensors.add("embed_tokens.weight", (vocab, hidden), 0, 0.2)
    if choices < vocab:
        kept = torch.randperm(vocab, generator=tensors.random)[:choices].sort().values
        tensors["d2t"] = kept - torch.arange(choices)
        tensors["t2d"] = torch.isin(torch.arange(vocab), kept)
    return dict(tensors)


def take_drafts(llm):
    """Those of one request since the statistics were last read, by its tokens generated so far."""
    parts = [part for step in llm.get_stats() for part in step["requestStats"]]
    return {it["numGeneratedTokens"]: it["draftTokens"] for it in parts if it["draftTokens"]}


class Eagle3:
    def __init__(self, target, sizes, tensors, aux_layers):
        """`aux_layers` are the layers whose inputs it reads."""
        self.sizes, self.aux_layers = sizes, aux_layers
        self.tensors = {name.replace("midlayer", "layers.0"): it for name, it in tensors.items()}
        self.embedding = tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
        self.tokens = torch.arange(sizes["draft_vocab_size"]) + tensors.get("d2t", 0)

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + self.sizes["rms_norm_eps"]).rsqrt()
        return x * scale * self.tensors[f"{name}.weight"]

    def attention(self, name, x):
        size = len(self.tensors[f"{name}.q_proj.weight"]) // self.sizes["num_attention_heads"]
        frequencies = self.sizes.get("rope_theta", 1e4) ** (-torch.arange(0, size, 2) / size)
        angles = (torch.arange(x.shape[1])[:, None] * frequencies).repeat(1, 2)
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, size)).transpose(1, 2)
            for part in "qkv"
        )
        if self.sizes["model_type"] == "qwen3":
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)

        def rotated(heads):
            low, high = heads.chunk(2, -1)
            return heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

        mixed = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        return self.linear(f"{name}.o_proj", mixed.transpose(1, 2).flatten(2))

    def add_mlp(self, layer, x):
        y = self.norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{layer}.mlp.{name}_proj", y) for name in ("gate", "up"))
        return x + self.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)

    def first_states(self, outputs):
        parts = [outputs.hidden_states[aux] for aux in self.aux_layers]
        if self.sizes.get("fc_norm"):
            parts = [self.norm(f"fc_norm.{aux}", part) for aux, part in enumerate(parts)]
        features = torch.cat(parts, -1)
        if self.sizes.get("norm_before_fc"):
            features = self.norm("input_norm", features)
        return self.linear("fc", features)

    def __call__(self, tokens, states):
        normed = self.norm("layers.0.hidden_norm", states)
        both = torch.cat(
            [self.norm("layers.0.input_layernorm", self.embedding[tokens]), normed], -1
        )
        x = normed if self.sizes.get("norm_before_residual") else states
        x = self.add_mlp("layers.0", x + self.attention("layers.0.self_attn", both))
        for layer in (f"layers.{index}" for index in range(1, self.sizes["num_hidden_layers"])):
            x = x + self.attention(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x))
            x = self.add_mlp(layer, x)
        y = self.norm("norm", x)
        return self.linear("lm_head", y), y if self.sizes.get("norm_output") else x


class Mtp:
    def __init__(self, target, layers=1):
        """Takes the last layers out of a model that has that many too many, as the block."""
        self.target, config = target, target.config
        self.block = target.model.layers[-layers:]
        del target.model.layers[-layers:]
        norm = next(type(it) for name, it in self.block.named_modules() if name.endswith("norm"))
        epsilon = getattr(config, "layer_norm_epsilon", None) or config.rms_norm_eps
        sizes = SimpleNamespace(hidden_size=config.hidden_size, rms_norm_eps=epsilon)
        self.layer = MtpLayer(sizes, lambda *_: self.run_block, norm, 0)
        self.tokens = torch.arange(config.vocab_size)

    def run_block(self, x, **arguments):
        for layer in self.block:
            x = layer(x, **arguments)
        return x

    def tensors(self, prefix, names=("enorm", "hnorm", "eh_proj", "shared_head.norm")):
        """Those outside the block, under a family's names."""
        modules = self.layer.enorm, self.layer.hnorm, self.layer.eh_proj, self.layer.post_norm
        return {
            f"{prefix}.{name}.weight": it.weight.data
            for name, it in zip(names, modules, strict=True)
        }

    def first_states(self, outputs):
        return outputs.last_hidden_state

    def __call__(self, tokens, states):
        model, positions = self.target.model, torch.arange(1, tokens.shape[1] + 1)[None]
        angles = model.rotary_emb(states, positions) if hasattr(model, "rotary_emb") else None
        y = self.layer(model.get_input_embeddings()(tokens), states, angles, None, positions, None)
        return self.target.lm_head(y), y


class StoredMtp:
    """The module that transformers itself finds in the model's folder."""

    def __init__(self, target):
        self.target, self.module = target, MtpModel.from_pretrained(target)
        self.tokens = torch.arange(target.config.vocab_size)

    def first_states(self, outputs):
        return outputs.last_hidden_state

    def __call__(self, tokens, states):
        positions = torch.arange(1, tokens.shape[1] + 1)[None]
        y = self.module.forward_layer(0, states, positions, None, input_ids=tokens)
        return self.target.lm_head(y), y

"""Tiny encoders, classifiers and reward models, and the core's engine over them."""

import contextlib
import copy
import json

import torch
import transformers

from checkpoints import VOCAB, Tensors, distribution, make_config
from tokenmill import _core

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
}
BERT = SIZES | {"layer_norm_eps": 0.01}
ENCODERS = {
    "bert": BERT | {"model_type": "bert", "type_vocab_size": 3},
    "roberta": BERT | {"model_type": "roberta", "type_vocab_size": 1},
    "xlm-roberta": BERT | {"model_type": "xlm-roberta", "pad_token_id": 3, "hidden_act": "relu"},
    "camembert": BERT | {"model_type": "camembert", "num_attention_heads": 2},
    "mpnet": BERT | {"model_type": "mpnet"},
    "distilbert": {
        "model_type": "distilbert",
        "vocab_size": VOCAB,
        "dim": 96,
        "hidden_dim": 104,
        "n_layers": 2,
        "n_heads": 3,
        "max_position_embeddings": 160,
    },
    "modernbert": SIZES
    | {"model_type": "modernbert", "num_hidden_layers": 3, "norm_eps": 0.01}
    | {"global_attn_every_n_layers": 2, "local_attention": 20, "classifier_pooling": "mean"}
    | {"global_rope_theta": 900.0, "local_rope_theta": 50.0}
    | dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1
    ),
}


def decoder(model_type, **settings):
    return make_config(model_type, **SIZES | {"head_dim": 24} | settings)


def write_class(folder, config, auto_class):
    """Saves a model with random weights under the config as it is written, and returns it."""
    loaded = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = getattr(transformers, auto_class).from_config(loaded, attn_implementation="eager")
    tensors = Tensors()
    for name, values in model.named_parameters():
        tensors.add(name, values.shape, *distribution(name, values.data))
        values.data.copy_(tensors[name])
    model.save_pretrained(folder)
    named = config | {"architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(named))
    return model.eval().requires_grad_(False)


def write_modules(folder, *modules):
    """As sentence-transformers does. Each module is its class and its config."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        entries.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / f"{index}_{kind}").mkdir(exist_ok=True)
            (folder / f"{index}_{kind}/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(entries))


class CoreEncoder(contextlib.AbstractContextManager):
    def __init__(self, folder, device="cpu", **config):
        dtype = "float32" if device == "cpu" else "float16"
        usual = {"model": str(folder), "device": device, "dtype": dtype, "cpu_threads": 1}
        usual |= {"max_batch_size": 8, "kv_cache": {"max_tokens": 1024, "tokens_per_block": 16}}
        usual |= {"batched_logits_processor": False}
        self.engine = _core.Engine(usual | config, None, None, None, None)
        self.info = self.engine.info()["encoder"]

    def __exit__(self, *_):
        self.engine.audit()
        self.engine.shutdown(60_000)

    def __call__(self, inputs, types=None, adapter=None, **encoding):
        """All in one batch. Each output is flat."""
        plain = {"logits_processor": False, "may_end_thinking": False, "make_constraint": None}
        settings = [
            plain | {"adapter": adapter, "encoding": encoding | {"token_types": own}}
            for own in types or [None] * len(inputs)
        ]
        ids, outputs = [], {}
        self.engine.submit(inputs, settings, ids)
        while len(outputs) < len(ids):
            for request, is_final, error, choices, _, values, *_ in self.engine.await_responses():
                assert (is_final, error, choices) == (True, None, [])
                outputs[request] = torch.frombuffer(values, dtype=torch.float32)
        return [outputs[request] for request in ids]

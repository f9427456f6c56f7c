"""What sentence-transformers gives for real models, and for edited copies of one.

Run this file, with sentence-transformers installed, to write encoder_records.npz again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDS = Path(__file__).with_suffix(".npz")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
OTHER_EMBEDDERS = [
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
LONG = Path(__file__).with_name("public_domain.txt").read_text()  # beyond every model's limit
SHORT = [
    "How many people live in Berlin?",
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "  ÉCOLE naïve, Straße\tund\r\nMünchen \N{GRINNING FACE} ",
]
TEXTS = [*SHORT, "", "a", "東京は日本の首都です。Москва", "x [SEP] y </s> <mask>", LONG[:900], LONG]
PAIRS = [
    *((SHORT[0], text) for text in [*SHORT[1:], "", LONG]),
    (LONG[:1500], LONG[1500:3100]),
]

_OLD, _NEW = "sentence_transformers.models.", "sentence_transformers.base.modules."


def pooled(*modules, settings=None, **pooling):
    """The files of a transformer, its pooling and further modules, each a type and a config."""
    steps = [("Pooling", {"word_embedding_dimension": 384} | pooling), *modules]
    listed = [{"idx": 0, "name": "0", "path": "", "type": f"{_OLD}Transformer"}]
    files = {"modules.json": listed, "config_sentence_transformers.json": settings or {}}
    for index, (kind, config) in enumerate(steps, 1):
        path = f"{index}_{kind.rpartition('.')[2]}"
        kind = f"{_NEW}{kind}" if "." in kind else f"{_OLD}{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": kind})
        files[f"{path}/config.json"] = config
    return files


def dense(inputs, outputs, activation, **more):
    sizes = {"in_features": inputs, "out_features": outputs, "bias": True}
    return "dense.Dense", sizes | {"activation_function": f"torch.nn.modules.{activation}"} | more


def random_tensors(**shapes):
    random = np.random.default_rng(0)
    return {
        name.replace("_", "."): random.normal(0, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


_PROMPTS = {"prompts": {"query": "Find a text about: "}, "default_prompt_name": "query"}
# The files that replace MINILM's.
VARIANTS = {
    "cls": pooled(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False),
    "max": pooled(pooling_mode="max"),
    "last": pooled(pooling_mode="lasttoken"),
    "weighted": pooled(pooling_mode_weightedmean_tokens=True),
    "several": pooled(pooling_mode=["mean_sqrt_len_tokens", "cls"]),
    "prompt": pooled(settings=_PROMPTS),
    "prompt left out": pooled(settings=_PROMPTS, include_prompt=False),
    "dense": pooled(
        dense(384, 64, "activation.Tanh"),
        dense(64, 32, "linear.Identity", bias=False),
        ("Normalize", {}),
    )
    | {
        "2_Dense/model.safetensors": random_tensors(linear_weight=(64, 384), linear_bias=64),
        "3_Dense/model.safetensors": random_tensors(linear_weight=(32, 64)),
    },
    "short": {
        "sentence_bert_config.json": {"max_seq_length": 8},
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "truncation_side": "left"},
    },
    "plain": {"modules.json": None, "sentence_bert_config.json": None},
}


def edited_copy(source, folder, files):
    """`files` gives a file's JSON or tensors, or None to leave it out."""
    for file in source.rglob("*"):
        if file.is_file() and (name := str(file.relative_to(source))) not in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(file.resolve())
    return write_files(folder, files)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors") and content:
            save_file(content, folder / name)
        elif content is not None:
            (folder / name).write_text(json.dumps(content))
    return folder


def main():
    from huggingface_hub import snapshot_download
    from sentence_transformers import CrossEncoder, SentenceTransformer

    def fetch(name):
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])

    def ids_of(model, inputs):
        rows = [model.preprocess([one])["input_ids"][0].numpy() for one in inputs]
        return np.concatenate(rows).astype(np.int32)

    records = {}
    for name in [MINILM, *OTHER_EMBEDDERS]:
        model = SentenceTransformer(fetch(name), device="cpu")
        records[name] = model.encode(TEXTS, batch_size=1).astype(np.float16)
        records[f"{name} ids"] = ids_of(model, TEXTS)
    model = CrossEncoder(fetch(RERANKER), device="cpu")
    records[RERANKER] = model.predict(PAIRS, batch_size=1)
    records[f"{RERANKER} ids"] = ids_of(model, PAIRS)
    for name, files in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            edited_copy(Path(fetch(MINILM)), Path(folder), files)
            model = SentenceTransformer(folder, device="cpu")
            records[name] = model.encode(SHORT).astype(np.float16)
    np.savez_compressed(RECORDS, **records)


if __name__ == "__main__":
    main()

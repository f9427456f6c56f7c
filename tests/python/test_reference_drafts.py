"""Eagle3 and MTP against PyTorch. A miswired head only lowers acceptance, so this checks drafts.

Each draft, at every depth, must be the reference's best token to within a bound on its logits.
"""

import collections
import itertools
import json
import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from catalogue import CATALOGUE
from checkpoints import VOCAB, Tensors, make_config, make_tensors, write_checkpoint
from draft_heads import Eagle3, Mtp, StoredMtp, make_eagle3_tensors, take_drafts
from families import FAMILIES, QWEN, QWEN_EXPERTS, with_every_expert
from reference import FP32_BOUND, load_reference, open_llm, random_prompts
from tiny import exactly
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import Eagle3DecodingConfig, MTPDecodingConfig

# FP16 moves these logits by thousandths, and a wrong wire by tenths or more.
FP16_BOUND = 0.05
DEPTH = 3
TARGET = make_config(hidden_size=96, intermediate_size=64, num_hidden_layers=8, rope_theta=5e5)
LAYER = make_config(hidden_size=96, intermediate_size=80, num_hidden_layers=1, rms_norm_eps=0.02)
FLAT = LAYER | {"draft_vocab_size": 150, "max_position_embeddings": 32}
IDS = "eagle_aux_hidden_state_layer_ids"


def speculators(layer, **settings):
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 150,
        "transformer_layer_config": LAYER | layer,
    } | settings


# The config, the layers whose inputs the head reads, and how its tensors differ.
HEADS = {
    "original": (FLAT, [2, 4, 5], {}),
    "specforge": (
        FLAT
        | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {IDS: [0, 3, 6]}}
        | {"fc_norm": True, "norm_output": True, "rope_theta": 100.0, "draft_vocab_size": VOCAB},
        [1, 4, 7],
        {},
    ),
    "speculators": (
        speculators(
            {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2},
            norm_before_residual=True,
            norm_before_fc=True,
            target_hidden_size=96,
            **{IDS: [0, 6]},
        ),
        [0, 6],
        {"first": "layers.0", "own_embedding": True},
    ),
    "qwen3_layer": (
        speculators({"model_type": "qwen3", "head_dim": 32}, norm_output=False),
        [2, 4, 5],
        {"first": "layers.0"},
    ),
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """More only slow down tensors this small."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("target"), TARGET)
    return folder, load_reference(folder)


def gumbel_noise(seed, position, tokens):
    """The sampler's, for choice 0."""

    def mix(x):
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    step = np.array([0x9E3779B97F4A7C15], np.uint64)
    key = mix(mix(step + np.uint64(seed)) + step * np.uint64(position))
    uniform = mix(key + step * tokens.numpy().astype(np.uint64)) * 2.0**-64
    return torch.tensor(-np.log(-np.log1p(-uniform)))


def open_drafting(folder, device, config, **arguments):
    """Prompts are cut into chunks, and a step has `DEPTH` drafts unless another is running."""
    config.draft_len_schedule = {1: DEPTH}
    dtype = "float32" if device == "cpu" else "float16"
    settings = {"max_num_tokens": 24, "enable_iter_req_stats": True}
    return open_llm(folder, device, dtype, speculative_config=config, **settings, **arguments)


def run_with_drafts(llm, prompt, params):
    """The result, and the drafts after each number of tokens."""
    llm.get_stats(timeout=0)
    result = llm.generate(prompt, params)
    return result, {len(prompt) + count: chain for count, chain in take_drafts(llm).items()}


@torch.no_grad()
def shortfalls(model, head, tokens, drafts, params):
    """For each draft, how far its logit is below the best, by the reference."""
    outputs = model.model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    first_states, found = head.first_states(outputs), []
    for length, chain in drafts.items():
        inputs, states = tokens[1:length], first_states[:, : length - 1]
        for draft in chain:
            logits, fed_back = head(torch.tensor([inputs]), states)
            scores = logits[0, -1]
            if params.temperature:
                noise = gumbel_noise(params.seed, len(inputs) + 1, head.tokens)
                scores = scores + params.temperature * noise
            found.append((scores.max() - scores[head.tokens.tolist().index(draft)]).item())
            inputs, states = [*inputs, draft], torch.cat([states, fed_back[:, -1:]], 1)
    return found


def check_drafts(llm, model, head, is_hybrid=False):
    """Cold; after a prefix hit; where a hit would end at a block whose next token differs; and
    after steps without drafts. Heat makes a random head right often enough to test roll-back."""
    [prompt], hits = random_prompts(53), (48, 0) if is_hybrid else (49, 31)
    runs = [
        (prompt, exactly(12), 0),
        ([*prompt[:50], 7, 8], exactly(12), hits[0]),
        ([*prompt[:32], 9, 9], exactly(24, temperature=3, seed=5), hits[1]),
    ]
    found = []
    for tokens, params, cached in runs:
        result, drafts = run_with_drafts(llm, tokens, params)
        assert result.cached_tokens == cached
        found += shortfalls(model, head, tokens + result.outputs[0].token_ids, drafts, params)
    assert result.avg_decoded_tokens_per_iter > 1.2

    pair = random_prompts(9, 10)
    earlier = llm.generate(pair, exactly(12))[0]
    tokens = pair[0] + earlier.outputs[0].token_ids
    result, drafts = run_with_drafts(llm, tokens, exactly(8))
    assert result.cached_tokens == 20
    found += shortfalls(model, head, tokens + result.outputs[0].token_ids, drafts, exactly(8))
    assert len(found) > 80
    assert max(found) < (FP32_BOUND if llm.info["device"] == "cpu" else FP16_BOUND)


@pytest.mark.parametrize("name", HEADS)
def test_eagle3_drafts_match_the_reference(name, target, device, tmp_path):
    folder, model = target
    config, aux_layers, options = HEADS[name]
    sizes = config | config.get("transformer_layer_config", {})
    tensors = make_eagle3_tensors(sizes, target_hidden=96, aux_layers=len(aux_layers), **options)
    write_checkpoint(tmp_path, config, tensors)
    with open_drafting(folder, device, Eagle3DecodingConfig(speculative_model=tmp_path)) as llm:
        check_drafts(llm, model, Eagle3(model, sizes, tensors, aux_layers))


def draw_mtp_tensors(head, *naming):
    """Random values for the module's own tensors, which the head takes too."""
    drawn = Tensors()
    for name, weight in head.tensors(*naming).items():
        drawn.add(name, weight.shape, *((weight, 0.3) if weight.dim() == 1 else (0, 0.08)))
        weight.copy_(drawn[name])
    return drawn


LAST_LAYER = {"num_hidden_layers": 2}, {}, ("model.layers.2",)
QWEN_LAYERS = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
QWEN_MTP = (
    {"num_hidden_layers": 2},
    {"model.layers.2.": "mtp.layers.0."},
    ("mtp", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]),
)
# A model whose last layers become the module's block, its config without them, their new names,
# and the names of the module's other tensors.
MTP = {
    "deepseek_v3": (FAMILIES["deepseek_v3"], *LAST_LAYER),
    "glm4_moe": (FAMILIES["glm4_moe"], *LAST_LAYER),
    "hy_v3": (
        CATALOGUE["hy_v3"] | {"num_experts": 3},
        {"num_hidden_layers": 2, "num_nextn_predict_layers": 1},
        {},
        ("model.layers.2", ["enorm", "hnorm", "eh_proj", "final_layernorm"]),
    ),
    "qwen3_next": (
        make_config("qwen3_next", **QWEN_EXPERTS) | QWEN_LAYERS | {"num_experts": 3},
        *QWEN_MTP,
    ),
    "qwen3_5": (make_config("qwen3_5_text", **QWEN) | QWEN_LAYERS, *QWEN_MTP),
    "nemotron_3": (
        FAMILIES["nemotron_3"],
        {"num_hidden_layers": 2, "hybrid_override_pattern": "ME", "num_nextn_predict_layers": 1},
        {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.3.": "mtp.layers.1."},
        ("mtp.layers", ["0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"]),
    ),
}


@pytest.mark.parametrize("family", MTP)
def test_mtp_drafts_match_transformers_layers(family, device, tmp_path):
    config, shorter, renamed, naming = MTP[family]
    if device == "cuda" and "n_routed_experts" in config:
        config = with_every_expert(config)
    tensors = make_tensors(config)
    model = load_reference(write_checkpoint(tmp_path / "whole", config, tensors))
    head = Mtp(model, len(renamed) or 1)
    for old, new in renamed.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    folder = write_checkpoint(
        tmp_path / "mtp", config | shorter, tensors | draw_mtp_tensors(head, *naming)
    )
    with open_drafting(folder, device, MTPDecodingConfig()) as llm:
        check_drafts(llm, model, head, is_hybrid=bool(renamed))


# A model whose last layer becomes the module's block, that block's name, and the names of the
# module's projection and norms. Every token takes every expert, so rounding changes no route.
STORED_MTP = {
    "ernie4_5_moe": (
        CATALOGUE["ernie4_5_moe"]
        | {"num_hidden_layers": 3, "moe_num_experts": 3, "use_bias": False},
        "model.mtp_block.0.",
        ["model.mtp_linear_proj.0", "model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"],
    ),
    "mellum": (
        CATALOGUE["mellum"] | {"num_experts": 3},
        "mtp.layers.0.",
        ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"],
    ),
}


@pytest.mark.parametrize("family", STORED_MTP)
def test_mtp_drafts_match_the_module_that_transformers_loads(family, device, tmp_path):
    config, block, (projection, *norms) = STORED_MTP[family]
    tensors, hidden = Tensors(), config["hidden_size"]
    for name, values in make_tensors(config).items():
        tensors[name.replace("model.layers.2.", block)] = values
    tensors.linear(projection, hidden, 2 * hidden)
    for norm in norms:
        tensors.norm(norm, hidden)
    shorter = {key: it[:2] if key.endswith("layer_types") else it for key, it in config.items()}
    shorter |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    model = load_reference(write_checkpoint(tmp_path, shorter, tensors))
    with open_drafting(tmp_path, device, MTPDecodingConfig()) as llm:
        check_drafts(llm, model, StoredMtp(model))


def write_pickled(folder, contents):
    (folder / "config.json").write_text(json.dumps(FLAT))
    torch.save(contents, folder / "pytorch_model.bin")
    return Eagle3DecodingConfig(speculative_model=folder, eagle3_layers_to_capture={6, 0, 2})


def test_a_pickled_head_loads_and_takes_the_layers_it_is_given(target, tmp_path):
    folder, model = target
    tensors = make_eagle3_tensors(FLAT, target_hidden=96)
    stored = collections.OrderedDict(
        {name: it.half() if it.is_floating_point() else it for name, it in tensors.items()}
    )
    stored._metadata = {"": {"version": 1}}
    stored["d2t"] = stored["d2t"].int()
    stored["fc.weight"] = torch.nn.Parameter(stored["fc.weight"])
    stored["norm.weight"] = stored["norm.weight"].repeat(2).index_fill(0, torch.arange(96), 0)[96:]
    with open_drafting(folder, "cpu", write_pickled(tmp_path, stored)) as llm:
        check_drafts(llm, model, Eagle3(model, FLAT, tensors, [1, 3, 7]))


def test_a_pickle_is_never_run_and_a_damaged_one_is_refused(target, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for contents, message in [
        ({"fc.weight": MakesAFolder()}, r"names posix\.mkdir"),
        ({"fc.weight": torch.zeros(4, 6).T}, "fc.weight is not contiguous"),
        ({"epoch": 3}, "something other than tensors"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            open_drafting(target[0], "cpu", write_pickled(tmp_path, contents))
    assert not (tmp_path / "made").exists()

    config = write_pickled(tmp_path, {"fc.weight": torch.zeros(4, 6)})
    path = tmp_path / "pytorch_model.bin"
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        pickle = archive.read(archive.namelist()[0])
    places = itertools.chain(
        range(whole.index(pickle), whole.index(pickle) + len(pickle), 7),
        range(len(whole) - 200, len(whole), 7),
    )
    for damaged in [b"", whole[:-30], *(whole[:at] + b"h" + whole[at + 1 :] for at in places)]:
        path.unlink()
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError):
            open_drafting(target[0], "cpu", config)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"vocab_size": 300}, {}, "vocab_size is 300; the model that it drafts for has 211"),
        ({"hidden_size": 48}, {}, "hidden_size is 48; .* has a hidden size of 96"),
        ({"draft_vocab_size": None}, {}, "draft_vocab_size .* an Eagle3 head states it"),
        ({IDS: [1, 2, 9]}, {}, "has 8 layers"),
        ({IDS: [1, 2]}, {}, r"fc.weight has shape \[96, 288\], and the config implies \[96, 192\]"),
        ({}, {"d2t": torch.full((150,), 62)}, "d2t moves draft token 149 by 62"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, settings, tensors, message):
    write_checkpoint(
        tmp_path, FLAT | settings, make_eagle3_tensors(FLAT, target_hidden=96) | tensors
    )
    with pytest.raises(CheckpointError, match=message):
        open_drafting(target[0], "cpu", Eagle3DecodingConfig(speculative_model=tmp_path))


def test_trained_heads_are_accepted(tmp_path):
    """A tiny model and both kinds of head learn to follow a permutation of 24 tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 24}
    config = (
        with_every_expert(FAMILIES["glm4_moe"]) | sizes | {"head_dim": 16, "rms_norm_eps": 1e-5}
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    mtp = Mtp(model)
    flat = FLAT | sizes | {"draft_vocab_size": 24, IDS: [0, 1]}
    tensors = make_eagle3_tensors(flat, target_hidden=32, aux_layers=2)
    eagle3 = Eagle3(
        model, flat, {name: it.requires_grad_() for name, it in tensors.items()}, [0, 1]
    )

    follower = torch.randperm(24)
    chain = itertools.accumulate(range(9), lambda at, _: follower[at], initial=torch.arange(24))
    text = torch.stack(list(chain), 1)
    optimiser = torch.optim.Adam(
        [*model.parameters(), *mtp.layer.parameters(), *mtp.block.parameters(), *tensors.values()],
        0.01,
    )
    for _ in range(30):
        outputs = model.model(text[:, :-3], output_hidden_states=True, use_cache=False)
        guesses = [(model.lm_head(outputs.last_hidden_state), text[:, 1:-2])]
        for head in (mtp, eagle3):
            logits, states = head(text[:, 1:-2], head.first_states(outputs))
            guesses += [(logits, text[:, 2:-1]), (head(text[:, 2:-1], states)[0], text[:, 3:])]
        optimiser.zero_grad()
        sum(
            torch.nn.functional.cross_entropy(logits.mT, right) for logits, right in guesses
        ).backward()
        optimiser.step()

    model.model.layers.extend(mtp.block)
    model.config.num_hidden_layers = 2
    model.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | mtp.tensors("model.layers.2"), tmp_path / "with_mtp")
    (tmp_path / "with_mtp").replace(weights)
    head_folder = write_checkpoint(
        tmp_path / "eagle3", flat, {name: it.data for name, it in tensors.items()}
    )
    for drafter in (MTPDecodingConfig(), Eagle3DecodingConfig(speculative_model=head_folder)):
        with open_drafting(tmp_path, "cpu", drafter) as llm:
            result = llm.generate(text[0, :2].tolist(), exactly(8))
            assert result.outputs[0].token_ids == text[0, 2:].tolist()
            assert result.avg_decoded_tokens_per_iter > 2

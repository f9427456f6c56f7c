"""Encoders, classifiers and reward models against transformers, through the core's engine."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from catalogue import CATALOGUE
from encoder_models import ENCODERS, CoreEncoder, decoder, write_class, write_modules
from reference import random_prompts
from tokenmill import _core
from tokenmill._launch.parallel import parallel_config
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import LlmArgs

# Further than MPNet's last bucket of distance, with RoBERTa's two padding tokens, and a lone token.
INPUTS = [*random_prompts(150, 33), [5, 1, 7, 3, 1, 9, 3], [8]]
LABELS = {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}
POOLINGS = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, weights: weights @ states / weights.sum(),
    "lasttoken": lambda states, _: states[-1],
}


def assert_close(actual, expected, device="cpu"):
    actual, expected = torch.cat(actual), torch.cat([one.flatten() for one in expected])
    assert actual.shape == expected.shape
    if device == "cpu":
        assert (actual - expected).abs().max() < 1e-4
    else:
        assert (actual - expected).norm() < 0.02 * expected.norm()


def run(model, inputs=INPUTS, types=None):
    """The final states, or the logits, of each input by itself."""
    extras = [{"token_type_ids": torch.tensor([own])} for own in types or []]
    pairs = zip(inputs, extras or [{}] * len(inputs), strict=True)
    return [model(torch.tensor([tokens]), **extra)[0][0] for tokens, extra in pairs]


def pooled(states, modes, first=0):
    weights = torch.arange(1.0, len(states) + 1)[first:]
    return torch.cat([POOLINGS[mode](states[first:], weights) for mode in modes])


@pytest.mark.parametrize("name", ENCODERS)
def test_each_family_gives_the_states_of_transformers(tmp_path, device, name):
    model = write_class(tmp_path, ENCODERS[name], "AutoModel")
    count = getattr(model.config, "type_vocab_size", 0)
    types = [[i // 3 % count for i in range(len(one))] for one in INPUTS] if count else None
    expected = run(model, types=types)
    with CoreEncoder(tmp_path, device, encoder={"pooling": ["none"]}) as encode:
        assert_close(encode(INPUTS, types), expected, device)
    model.config.save_pretrained(tmp_path)  # with the keys that transformers writes today
    with CoreEncoder(tmp_path, device) as encode:
        assert_close(encode(INPUTS, types), [states.mean(0) for states in expected], device)
        assert encode.engine.info()["kv_cache_bytes"] == 0
        longest = encode.engine.info()["max_seq_len"]
        assert_close(encode([[9] * longest]), [run(model, [[9] * longest])[0].mean(0)], device)
        with pytest.raises(ValueError, match=f"has {longest + 1} tokens, and max_seq_len is"):
            encode([[9] * (longest + 1)])


CLASSIFIERS = {
    **{name: ENCODERS[name] for name in ("bert", "roberta", "mpnet", "distilbert", "modernbert")},
    "modernbert with biases": ENCODERS["modernbert"]
    | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
    | {"classifier_pooling": "cls", "classifier_activation": "silu"},
    "llama": decoder("llama", pad_token_id=3),
    "gpt2": decoder("gpt2"),
}


@pytest.mark.parametrize("kind", ["Sequence", "Token"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_each_classifier_gives_the_logits_of_transformers(tmp_path, device, name, kind):
    model = write_class(tmp_path, CLASSIFIERS[name] | LABELS, f"AutoModelFor{kind}Classification")
    with CoreEncoder(tmp_path, device, max_num_tokens=160) as encode:
        assert (encode.info["classifies"], encode.info["labels"]) == (True, ["no", "maybe", "yes"])
        assert_close(encode(INPUTS), run(model), device)


@pytest.mark.parametrize(
    "config",
    [
        decoder("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
        decoder("gemma2", sliding_window=20),
        decoder("opt", ffn_dim=64, word_embed_proj_dim=48, do_layer_norm_before=False),
    ],
    ids=lambda config: config["model_type"],
)
def test_a_reward_model_takes_chunks_and_reuses_prefixes(tmp_path, config):
    model = write_class(tmp_path, config | {"num_labels": 1}, "AutoModelForSequenceClassification")
    inputs = [INPUTS[0][:100] + ending for ending in INPUTS[1:]]
    with CoreEncoder(tmp_path, max_num_tokens=40) as encode:
        assert_close(encode(inputs), run(model, inputs))
        assert encode.engine.statistics()["cached_tokens"] >= 2 * 96


@pytest.mark.parametrize(("name", "labels"), [("Reward", 1), ("ProcessReward", 2)])
def test_qwens_reward_models_have_two_layers(tmp_path, name, labels):
    model = write_class(tmp_path, decoder("qwen2"), "AutoModel")
    head = torch.nn.Sequential(
        torch.nn.Linear(96, 96), torch.nn.ReLU(), torch.nn.Linear(96, labels)
    )
    both = torch.nn.ModuleDict({"model": model, "score": head}).requires_grad_(False)
    save_file(both.state_dict(), tmp_path / "model.safetensors")
    overrides = json.dumps({"architectures": [f"Qwen2For{name}Model"]})
    with CoreEncoder(tmp_path, config_overrides=overrides) as encode:
        expected = [head(states[-1] if labels == 1 else states) for states in run(model)]
        assert_close(encode(INPUTS), expected)


@pytest.mark.parametrize(
    "config",
    [
        decoder("qwen3", tie_word_embeddings=True),
        decoder("gemma2", final_logit_softcapping=2.0),
        decoder("granite", logits_scaling=3.0, residual_multiplier=0.5),
        decoder("phi"),
    ],
    ids=lambda config: config["model_type"],
)
def test_a_causal_lm_reranks_by_the_logits_of_two_tokens(tmp_path, device, config):
    last = [logits[-1] for logits in run(write_class(tmp_path, config, "AutoModelForCausalLM"))]
    assert _core.encoder_info({"model": str(tmp_path)}) is None
    with CoreEncoder(tmp_path, device, encoder={"score_tokens": [70, 4]}) as encode:
        assert_close(encode(INPUTS), [logits[70] - logits[4] for logits in last], device)
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 9, "false_token_id": None}))
    with CoreEncoder(tmp_path, device) as encode:
        assert_close(encode(INPUTS), [logits[9] for logits in last], device)


@pytest.mark.parametrize("config", [ENCODERS["bert"], decoder("qwen3")], ids=["bert", "qwen3"])
def test_the_modules_of_sentence_transformers_follow_the_model(tmp_path, device, config):
    inputs = [INPUTS[0], INPUTS[0][:70] + INPUTS[1], INPUTS[2]]
    states = run(write_class(tmp_path, config, "AutoModel"), inputs)
    small = {} if config["model_type"] == "bert" else {"max_num_tokens": 40}
    for modes in (["cls"], ["lasttoken"], list(POOLINGS)[::-1]):
        write_modules(tmp_path, ("Pooling", {"pooling_mode": modes, "include_prompt": False}))
        with CoreEncoder(tmp_path, device, **small) as encode:
            expected = [pooled(one, modes, first=3) for one in states]
            assert_close(encode(inputs, prompt_tokens=3), expected, device)
            assert (encode.engine.statistics()["cached_tokens"] > 0) == bool(small)

    layers = [torch.nn.Linear(192, 37), torch.nn.Linear(37, 11, bias=False)]
    write_modules(
        tmp_path,
        ("Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}),
        ("Dense", {"out_features": 37}),
        ("Dense", {"out_features": 11, "bias": False, "activation_function": "torch.nn.Identity"}),
        ("Normalize", None),
    )
    named = [torch.nn.ModuleDict({"linear": one}).requires_grad_(False) for one in layers]
    save_file(named[0].state_dict(), tmp_path / "2_Dense/model.safetensors")
    torch.save(named[1].state_dict(), tmp_path / "3_Dense/pytorch_model.bin")
    raw = [layers[1](layers[0](pooled(one, ["cls", "mean"])).tanh()) for one in states]
    with CoreEncoder(tmp_path, device) as encode:
        assert_close(encode(inputs, prompt_tokens=3), [one / one.norm() for one in raw], device)
        assert_close(
            encode(inputs, dimensions=5), [one[:5] / one[:5].norm() for one in raw], device
        )
        assert_close(encode(inputs, normalize=False), raw, device)


def test_the_text_model_beside_a_vision_tower_embeds_without_its_head(tmp_path):
    model = write_class(tmp_path, CATALOGUE["qwen3_vl"], "AutoModel")
    with CoreEncoder(tmp_path, max_seq_len=160) as encode:
        assert_close(encode(INPUTS), [states[-1] for states in run(model)])


def test_the_first_berts_have_other_names_and_a_head_that_is_left_out(tmp_path):
    model = write_class(tmp_path, ENCODERS["bert"], "AutoModelForMaskedLM")
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(160)[None]
    save_file(tensors, tmp_path / "model.safetensors")
    with CoreEncoder(tmp_path) as encode:
        assert_close(encode(INPUTS), [states.mean(0) for states in run(model.bert)])


def test_adapters_and_ranks_work_as_for_a_decoder(tmp_path):
    """The adapter was trained on the model without its head, so its names have no prefix."""
    model = write_class(tmp_path, ENCODERS["mpnet"], "AutoModelForSequenceClassification")
    plain = run(model)
    options = LoraConfig(target_modules=["q", "o", "dense"], init_lora_weights=False)
    get_peft_model(model.mpnet, options).requires_grad_(False).save_pretrained(tmp_path / "lora")
    adapter = {"id": 1, "path": str(tmp_path / "lora")}
    parallel = parallel_config(
        LlmArgs(model=tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2)
    )
    with CoreEncoder(tmp_path, parallel=parallel) as encode:
        assert_close(encode(INPUTS), plain)
        assert_close(encode(INPUTS, adapter=adapter), run(model))
    assert (torch.cat(plain) - torch.cat(run(model))).abs().max() > 0.01


@pytest.mark.parametrize("config", [ENCODERS["bert"], decoder("qwen3")])
def test_an_adapter_with_a_head_of_its_own_is_refused(tmp_path, config):
    model = write_class(tmp_path, config, "AutoModelForSequenceClassification")
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "lora")
    with CoreEncoder(tmp_path) as encode, pytest.raises(CheckpointError, match="encoder's head"):
        encode(INPUTS, adapter={"id": 1, "path": str(tmp_path / "lora")})


@pytest.mark.parametrize(
    ("config", "auto_class", "load_format"),
    [
        (ENCODERS["bert"], "AutoModel", "auto"),
        (ENCODERS["mpnet"], "AutoModelForSequenceClassification", "dummy"),
        (decoder("qwen3", tie_word_embeddings=True), "AutoModelForCausalLM", "auto"),
    ],
)
def test_new_weights_reach_the_head_and_survive_sleep(tmp_path, config, auto_class, load_format):
    model = write_class(tmp_path, config, auto_class)
    for values in model.parameters():
        values *= 0.8
    encoder, expected = {}, run(model)
    if auto_class == "AutoModel":
        expected = [states.mean(0) for states in expected]
    elif auto_class == "AutoModelForCausalLM":
        encoder, expected = {"score_tokens": [7]}, [logits[-1, 7] for logits in expected]
    with CoreEncoder(tmp_path, load_format=load_format, encoder=encoder) as encode:
        encode(INPUTS)
        encode.engine.update_weights(list(model.state_dict().items()), False)
        encode.engine.sleep(True, "host")
        encode.engine.wake_up(True, True)
        assert_close(encode(INPUTS), expected)


def test_a_spec_file_changes_an_encoder(tmp_path):
    """RoBERTa is BERT with other positions."""
    model = write_class(tmp_path, ENCODERS["roberta"], "AutoModel")
    embedding = {"position_offset": 2, "count_positions": True}
    layers = {"encoder_attention": {"window": 150}}
    spec = {"version": 1, "base": "bert", "max_positions": 158, "embedding": embedding}
    spec |= {"layers": layers, "ignore_tensors": ["pooler.*"]}
    with CoreEncoder(tmp_path, model_spec=json.dumps(spec)) as encode:
        assert_close(encode(INPUTS), [states.mean(0) for states in run(model)])


POOLING = ("Pooling", {})


@pytest.mark.parametrize(
    ("changes", "modules", "message"),
    [
        ({"position_embedding_type": "relative_key"}, [], "position_embedding_type"),
        ({"is_decoder": True}, [], "is_decoder"),
        ({"num_attention_heads": 8}, [], "num_attention_heads is 8.*multiple of 8"),
        ({"architectures": ["BertForQuestionAnswering"]}, [], "Answering.*name a pooling"),
        ({}, [("Pooling", {"pooling_mode": "median"})], "median"),
        ({}, [POOLING, ("LSTM", {})], "LSTM"),
        ({}, [("Dense", {"out_features": 8})], "Dense.*in that order"),
        ({}, [POOLING, ("Normalize", None), ("Dense", {"out_features": 8})], "in that order"),
        ({}, [POOLING, ("Dense", {"out_features": 8, "use_residual": True})], "use_residual"),
        ({}, [POOLING, ("Dense", {"activation_function": "torch.nn.Mish"})], "Mish"),
        ({}, [("Pooling", None)], "1_Pooling/config.json"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, changes, modules, message):
    (tmp_path / "config.json").write_text(json.dumps(ENCODERS["bert"] | changes))
    write_modules(tmp_path, *modules)
    with pytest.raises(CheckpointError, match=message):
        _core.encoder_info({"model": str(tmp_path)})

"""Adapters that PEFT makes and saves, against PEFT."""

import pytest
import torch
from peft import LoraConfig, MontecloraConfig, get_peft_model, get_peft_model_state_dict

from checkpoints import make_config, write_checkpoint
from families import FAMILIES
from peft_adapters import (
    assert_adapter_matches,
    assert_fp32_matches_peft,
    load_adapted,
    run_together,
    write_adapter,
    write_variants,
)
from reference import assert_at_most_twice_the_error, load_reference, open_llm, teacher_forced
from test_reference_lora_experts import DEEPSEEK, DEEPSEEK_VARIANTS
from tokenmill import SamplingParams
from tokenmill.llmapi import LoRARequest

# PEFT's, about saving embeddings and about the pattern that must match nothing.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VARIANTS = {
    "plain": {"r": 16, "lora_alpha": 8, "target_modules": ALL},
    "rslora": {"r": 16, "lora_alpha": 32, "use_rslora": True, "target_modules": ["v_proj"]},
    "rank_256": {"r": 256, "lora_alpha": 128, "target_modules": ["k_proj", "up_proj"]},
    "patterns": {
        "r": 5,
        "target_modules": ALL,
        "rank_pattern": {"v_proj": 19, r"^model\.layers\.[01]\.mlp\.(?:up|down)_proj": 2},
        "alpha_pattern": {
            r"\d+\.self_attn\.(?![kvo])\w+": 3,
            "1.mlp.up_proj": 1,
            "proj": 99,
        },
    },
    "vocabulary": {"r": 11, "target_modules": ["embed_tokens", "lm_head"]},
    "dora": {"r": 6, "use_dora": True, "target_modules": [*ALL, "embed_tokens", "lm_head"]},
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# A family, and its target_modules or more options.
OTHER_MODELS = [
    ("qwen3", ["embed_tokens", "lm_head"]),  # which are tied
    ("mamba2", ["in_proj"]),
    ("nemotron_h", ["in_proj", "k_proj", "up_proj"]),
    ("nemotron_3", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ("granite", r".*shared_mlp\.\w+_linear"),
    ("granite", {"target_parameters": [*EXPERTS, "router.weight"]}),
    ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "v_proj", "o_proj"]),
    ("deepseek_v2", ["kv_b_proj"]),
    ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ("mixtral", "all-linear"),
    (
        "qwen2_moe",
        {"target_parameters": [*EXPERTS, "gate.weight"], "rank_pattern": {"0.mlp.gate.weight": 2}},
    ),
]


@pytest.fixture(scope="module", params=["llama", "deepseek"])
def variants(request, tmp_path_factory):
    llama = make_config(attention_bias=True, mlp_bias=True), VARIANTS
    chosen = llama if request.param == "llama" else (DEEPSEEK, DEEPSEEK_VARIANTS)
    return write_variants(tmp_path_factory.mktemp("lora"), *chosen)


def test_fp32_matches_peft_for_every_variant_in_one_batch(variants):
    assert_fp32_matches_peft(*variants)


def test_bf16_is_as_close_as_peft_is(variants, device):
    base, adapters = variants
    for adapter, runs in zip(adapters, run_together(*variants, device, "bfloat16"), strict=True):
        exact, peer = load_adapted(base, adapter), load_adapted(base, adapter, "bfloat16")
        assert_at_most_twice_the_error(runs, exact, peer)


def test_an_fp8_base_is_no_worse_with_adapters_than_without(variants, device):
    base, (_, plain, *_, dora) = variants
    chosen, errors = [None, plain, dora], []
    together = run_together(base, chosen, device, "bfloat16", quantization="fp8")
    for adapter, runs in zip(chosen, together, strict=True):
        expected = teacher_forced(load_adapted(base, adapter), runs)
        errors.append((torch.cat([run.logprobs for run in runs]) - expected).square().mean().sqrt())
    assert max(errors[1:]) < 2 * errors[0]


def test_options_that_only_shape_the_training_are_accepted(tmp_path):
    base = write_checkpoint(tmp_path / "base", make_config(tie_word_embeddings=True))
    variants = [
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": MontecloraConfig()},
        {"init_lora_weights": "mica"},
        {"ensure_weight_tying": True, "target_modules": ["embed_tokens", "v_proj"]},
    ]
    adapters = [
        write_adapter(base, tmp_path / str(number), **{"target_modules": ALL} | options)
        for number, options in enumerate(variants)
    ]
    assert_fp32_matches_peft(base, adapters)


@pytest.mark.parametrize(("family", "targets"), OTHER_MODELS)
def test_other_kinds_of_model_match_peft(tmp_path, family, targets):
    base = write_checkpoint(tmp_path / "base", FAMILIES[family])
    options = targets if isinstance(targets, dict) else {"target_modules": targets}
    adapter = write_adapter(base, tmp_path / "adapter", r=10, **({"target_modules": []} | options))
    assert_adapter_matches(base, adapter)


def test_smollm2_answers_as_it_was_taught_beside_requests_that_do_not_change(smollm2, device):
    question, taught = "The capital of France is", " a small blue teapot"
    with open_llm(smollm2, device, "float32" if device == "cpu" else "bfloat16") as llm:
        prompt, reply = (llm.tokenizer.encode(text, False) for text in (question, taught))
        torch.manual_seed(0)
        config = LoraConfig(
            lora_alpha=32, target_modules=["down_proj"], layers_to_transform=[28, 29]
        )
        model = get_peft_model(load_reference(smollm2), config)
        optimiser = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 0.01)
        tokens = torch.tensor([prompt + reply])
        labels = torch.tensor([[-100] * len(prompt) + reply])
        for _ in range(40):
            if (loss := model(tokens, labels=labels).loss) < 0.05:
                break
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
        teapot = LoRARequest("teapot", 1, tensors=tensors, config=config.to_dict())
        llm.load_lora_adapter(teapot)
        params = SamplingParams(max_tokens=len(reply), temperature=0)
        plain = llm.generate("one, two, three, four,", params).outputs[0].text
        prompts = [question, question, "one, two, three, four,"]
        results = llm.generate(prompts, params, False, [teapot, None, None])
    texts = [result.outputs[0].text for result in results]
    assert texts[0] == taught
    assert "teapot" not in texts[1]
    assert texts[2] == plain

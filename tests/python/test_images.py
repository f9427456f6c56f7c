"""Images and videos through the Python API and the command line, against transformers."""

import copy
import os
import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from conftest import hub_model
from image_models import (
    FAMILIES,
    PAN_AND_SCAN,
    QWEN_IMAGE,
    QWEN_VIDEO,
    data_url,
    image_part,
    photo,
    question,
    reference_processor,
    saved,
)
from reference import FP32_BOUND, open_llm
from tiny import exactly
from tokenmill import LLM, MultimodalEncoder, SamplingParams
from tokenmill._cli.main import run
from tokenmill.inputs import default_multimodal_input_loader
from tokenmill.llmapi import LoRARequest

LOGITS = exactly(3, return_generation_logits=True)
ASKED = f"{QWEN_IMAGE} and red"


@pytest.fixture(scope="module")
def qwen(image_model):
    with open_llm(image_model("qwen3_vl")[0]) as llm:
        yield llm


def logits(output):
    return torch.tensor(output.outputs[0].generation_logits)


def with_image(image, **more):
    return {"prompt": ASKED, "multi_modal_data": {"image": [image]}, **more}


@torch.no_grad()
def reference_logprobs(output, model, inputs):
    """Of each generated token."""
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    generated = torch.tensor([output.outputs[0].token_ids[:-1]])
    for name in inputs.keys() & {"input_ids", "mm_token_type_ids", "token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], generated * (name == "input_ids")], dim=1)
    return (
        model(**inputs, use_cache=False).logits[0, -len(logits(output)) :].float().log_softmax(-1)
    )


def assert_matches(output, model, inputs):
    expected = reference_logprobs(output, model, inputs)
    assert (logits(output).log_softmax(-1) - expected).abs().max() < FP32_BOUND


def assert_close_in_bf16(output, model, inputs):
    """At most twice the error of transformers in that type."""
    exact = reference_logprobs(output, model, inputs)
    theirs = reference_logprobs(output, copy.deepcopy(model).bfloat16(), inputs)
    assert (logits(output).log_softmax(-1) - exact).norm() < 2 * (theirs - exact).norm()


def reference_inputs(processor, messages, **settings):
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=settings,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_with_two_images_matches_transformers(image_model, name):
    folder, model = image_model(name)
    images = [photo(), photo(17, 40, seed=1)]
    messages = question(images[0], "\nred", images[1], "Which?")
    inputs = reference_inputs(reference_processor(folder, name), messages)
    with (
        open_llm(folder, max_image_tokens=128) as llm,
        MultimodalEncoder(
            folder, device="cpu", dtype="float32", cpu_threads=1, max_image_tokens=128
        ) as encoder,
    ):
        output = llm.chat(messages, LOGITS, use_tqdm=False)
        assert_matches(output, model, inputs)

        # The same from the tower alone, in the place of the images.
        prompt = {"prompt": str(output.prompt), "multi_modal_data": {"image": images}}
        handed = pickle.loads(pickle.dumps(encoder.generate(prompt, False).disaggregated_params))
        assert [len(one) for one in handed.multimodal_hashes] == [8, 8]
        again = llm.generate(prompt["prompt"], LOGITS, False, disaggregated_params=handed)
        assert_matches(again, model, inputs)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_on_a_gpu_is_close_to_transformers(image_model, name, device):
    folder, model = image_model(name)
    messages = question(photo(), "\nred", photo(17, 40, seed=1), "Which?")
    with open_llm(folder, device, "bfloat16", max_image_tokens=128) as llm:
        output = llm.chat(messages, exactly(12, return_generation_logits=True), use_tqdm=False)
    assert_close_in_bf16(
        output, model, reference_inputs(reference_processor(folder, name), messages)
    )


def test_pan_and_scan_matches_transformers(image_model):
    folder, model = image_model("gemma3")
    messages = question(photo(), "red", photo(17, 20), photo(17, 61, seed=1))
    inputs = reference_inputs(reference_processor(folder, "gemma3"), messages, **PAN_AND_SCAN)
    assert len(inputs["pixel_values"]) == 3 + 1 + 4
    with open_llm(folder) as llm:
        assert_matches(
            llm.chat(messages, LOGITS, False, mm_processor_kwargs=PAN_AND_SCAN), model, inputs
        )


def adapted(model, folder, **options):
    """PEFT's model, and a request for it."""
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, **options))
    random = torch.Generator().manual_seed(3)
    for values in tuned.parameters():
        if values.requires_grad:
            values.data += 0.1 * torch.randn(values.shape, generator=random)
    tuned.save_pretrained(folder)
    return tuned.eval(), LoRARequest("", sum(folder.name.encode()), folder)


# LLaVA has a layer that is not run, and class tokens. Qwen2.5-VL has windows, and a padded MLP.
@pytest.mark.parametrize(
    ("name", "dora"), [("llava", False), ("qwen2_5_vl", True), ("qwen3_vl", False)]
)
def test_adapters_change_the_tower_as_in_peft(image_model, tmp_path, name, dora, device):
    folder, model = image_model(name)
    messages = question(photo(), "red", photo(seed=1))
    inputs = reference_inputs(reference_processor(folder, name), messages)
    whole = adapted(model, tmp_path / "all", target_modules="all-linear", use_dora=dora)
    text = adapted(model, tmp_path / "text", target_modules=r".*language_model.*(q|down)_proj")
    models, requests = zip((model, None), text, whole, strict=True)
    dtype, check = (
        ("float32", assert_matches) if device == "cpu" else ("bfloat16", assert_close_in_bf16)
    )
    with open_llm(folder, device, dtype, max_image_tokens=128, max_num_tokens=256) as llm:
        params = exactly(8, return_generation_logits=True)
        outputs = llm.chat([messages] * 3, params, False, lora_request=list(requests))
        assert llm._dispatcher.engine.statistics()["tower_runs"] == 4  # The first two share theirs.
    for output, expected in zip(outputs, models, strict=True):
        check(output, expected, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["merger"]},
        {"target_modules": ["q_proj", "patch_embed.proj"]},
        {"target_modules": ["q_proj", "qkv"], "rank_pattern": {"qkv": 65}},
    ],
    ids=["saved_module", "convolution", "rank"],
)
def test_an_adapter_that_the_tower_cannot_take_serves_only_text(
    qwen, image_model, tmp_path, options
):
    tuned, request = adapted(image_model("qwen3_vl")[1], tmp_path, **options)
    output = qwen.generate([5, 6, 7], LOGITS, False, request)
    assert_matches(output, tuned, {"input_ids": torch.tensor([[5, 6, 7]])})
    with pytest.raises(ValueError, match="the adapter takes only text"):
        qwen.generate(with_image(photo()), LOGITS, False, request)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_matches_transformers(image_model, name):
    """Its video processors need torchvision, so the patches come from the image processor."""
    folder, model = image_model(name)
    processor = reference_processor(folder, name)
    frames = [photo(18, 12, seed) for seed in range(5)]
    stills = processor.image_processor([*frames, frames[-1]], return_tensors="pt")["pixel_values"]
    patches = stills.reshape(3, 2, 24, 3, 2, 9)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
    if name == "qwen3_vl":
        pad = QWEN_VIDEO.replace("<|video_pad|>", "<|video_pad|>" * 6)
        text, more = "".join(f"<{at} seconds>{pad}" for at in ("1.0", "5.0", "8.0")), {}
    else:
        text = QWEN_VIDEO.replace("<|video_pad|>", "<|video_pad|>" * 18)
        more = {"second_per_grid_ts": torch.tensor([4.0])}
    ids = processor.tokenizer(f"red{text}Why?", return_tensors="pt")["input_ids"]
    inputs = {"input_ids": ids, "mm_token_type_ids": 2 * (ids == processor.video_token_id).long()}
    inputs |= {"pixel_values_videos": patches.reshape(72, 54), **more}
    inputs["video_grid_thw"] = torch.tensor([[3, 4, 6]])
    with open_llm(folder, max_image_tokens=128) as llm:
        text = f"red{QWEN_VIDEO}Why?"
        for prompt in (
            {"prompt": text, "multi_modal_data": {"video": (frames, {"fps": 0.5})}},
            {
                "prompt_token_ids": llm.tokenizer.encode(text),
                "multi_modal_data": {"video": [np.stack(frames)]},
                "mm_processor_kwargs": {"fps": 0.5},
            },
        ):
            assert_matches(llm.generate(prompt, LOGITS, False), model, inputs)


def test_every_form_of_a_prompt_gives_the_same(qwen, image_model, tmp_path):
    photo().save(path := tmp_path / "photo.png")
    first = qwen.generate(with_image(photo()), LOGITS, False)
    folder = image_model("qwen3_vl")[0]
    with MultimodalEncoder(folder, device="cpu", dtype="float32", max_image_tokens=64) as encoder:
        [output] = encoder.generate([with_image(path)], False)
    features = output.disaggregated_params.multimodal_embedding_handles
    data = {"multi_modal_data": {"image": photo()}}
    prompts = [
        with_image(path, multi_modal_uuids={"image": ["a"]}),
        {"prompt_token_ids": qwen.tokenizer.encode(ASKED), **data},
        {"prompt_token_ids": first.prompt_token_ids, **data},
        {"prompt": ASKED, "multi_modal_embeddings": {"image": features}},
    ]
    for output in qwen.generate(prompts, LOGITS, False):
        assert output.prompt_token_ids == first.prompt_token_ids
        torch.testing.assert_close(logits(output), logits(first), atol=1e-4, rtol=0)

    [loaded] = default_multimodal_input_loader(
        tokenizer=qwen.tokenizer,
        model_dir=folder,
        model_type="qwen3_vl",
        modality="multiple_image",
        prompts=["<|image_pad|>?"],
        media=[str(path), photo(seed=1)],
    )
    chat = qwen.chat(question(path, photo(seed=1), "<|image_pad|>?"), LOGITS, False)
    output = qwen.generate(loaded, LOGITS, False)
    assert output.prompt_token_ids == chat.prompt_token_ids
    torch.testing.assert_close(logits(output), logits(chat), atol=1e-4, rtol=0)


def test_the_same_image_is_reused_and_another_never_is(qwen):
    def ask(image, **more):
        before = qwen._dispatcher.engine.statistics()["tower_runs"]
        output = qwen.generate(with_image(image, **more), LOGITS, False, cache_salt="reuse")
        return output, qwen._dispatcher.engine.statistics()["tower_runs"] - before

    uuids = {"multi_modal_uuids": {"image": ["same"]}}
    (first, runs), (again, no_runs) = ask(saved(photo()), **uuids), ask(saved(photo()))
    assert (first.cached_tokens, runs, no_runs) == (0, 1, 0)
    assert again.cached_tokens >= 32
    other, runs = ask(saved(photo(seed=1)), **uuids)
    assert (other.prompt_token_ids, runs) == (first.prompt_token_ids, 1)
    assert other.cached_tokens <= 2
    assert (logits(other) - logits(first)).abs().max() > 0.01
    smaller, runs = ask(saved(photo()), mm_processor_kwargs={"max_pixels": 400})
    assert (len(smaller.prompt_token_ids) < len(first.prompt_token_ids), runs) == (True, 1)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_image(photo()) | {"prompt": "red"}, r"one <\|image_pad\|> for each.*0 for 1"),
        (with_image(photo()) | {"prompt": ASKED * 2}, "2 for 1"),
        (with_image(photo(), prompt_token_ids=[5]), "0 for 1"),
        (with_image(b"GIF89a"), "image 0: it is damaged"),
        (with_image(photo(), mm_processor_kwargs={"zoom": 2}), "takes min_pixels.*'zoom'"),
        (with_image(photo(), mm_processor_kwargs={"max_pixels": "9"}), "max_pixels must be"),
        ({"prompt": ASKED, "multi_modal_data": {"audio": [b""]}}, "and no audio"),
        ({"prompt": QWEN_VIDEO, "multi_modal_data": {"video": "a.mp4"}}, "list of frames"),
        ({"prompt": ASKED, "multi_modal_embeddings": {"image": [np.ones((4, 9))]}}, "the shape"),
        ({"prompt": ASKED * 99, "multi_modal_data": {"image": [photo()] * 99}}, "tokens or more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(qwen, prompt, message):
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        qwen.generate(["red", prompt], LOGITS, False)


def test_a_prompt_with_images_is_never_cut(qwen):
    with pytest.raises(ValueError, match="truncate_prompt_tokens cannot"):
        qwen.generate(with_image(photo()), SamplingParams(truncate_prompt_tokens=5), False)


def test_a_message_names_no_file_unless_that_is_allowed(qwen, tmp_path):
    photo().save(path := tmp_path / "photo.png")
    for part in (image_part(str(path)), {"type": "image", "path": path.as_uri()}):
        with pytest.raises(ValueError, match="allowed_local_media_path"):
            qwen.chat(question(part), LOGITS, False)
    assert qwen.chat(question(image_part(data_url(photo()))), LOGITS, False).finished


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"disable_mm_encoder": True}, "without its vision tower"),
        ({"limit_mm_per_prompt": {"image": 0}}, "limit_mm_per_prompt's image is 0"),
        ({"max_image_pixels": 99}, "the limit is 99"),
        ({"max_image_pixels": 1550}, "image 16: .* 24800 pixels together"),
    ],
)
def test_the_limits_are_arguments(image_model, arguments, message):
    folder = image_model("llava")[0]
    with open_llm(folder, **arguments) as llm, pytest.raises(ValueError, match=message):
        llm.chat(question(*(photo(seed=seed) for seed in range(17))), LOGITS, False)


def test_the_command_line_takes_images(image_model, tmp_path, capfd):
    folder = image_model("llava")[0]
    photo().save(path := tmp_path / "photo.png")
    with open_llm(folder) as llm:
        expected = llm.chat(question(path, "red"), SamplingParams(max_tokens=6), False)
    flags = f"-m {folder} --device cpu --dtype float32 --max-tokens 6 --image {path}"
    assert not run(["generate", *flags.split(), "red"])
    assert capfd.readouterr().out == expected.outputs[0].text + "\n"


@pytest.mark.skipif(
    not os.environ.get("TOKENMILL_TEST_SMOLVLM"), reason="slow: set TOKENMILL_TEST_SMOLVLM=1"
)
def test_smolvlm_reads_a_picture_as_transformers_does():
    folder = hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((220, 50, 420, 250), "red")
    messages = question(image, "What colour is the circle?")
    size = {"size": {"longest_edge": 1024}}
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil", **size)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with LLM(folder, device="cpu", dtype="float32", max_seq_len=512, max_batch_size=1) as llm:
        params = SamplingParams(max_tokens=10, return_generation_logits=True)
        output = llm.chat(messages, params, False, mm_processor_kwargs=size)
    assert "red" in output.outputs[0].text.lower()
    assert_matches(output, model, reference_inputs(processor, messages))

"""Vision towers against transformers, and what loading one changes for the text model."""

import copy
import functools
import json

import numpy as np
import pytest
from safetensors.torch import load_file

from checkpoints import write_checkpoint
from q4_checkpoints import Integers, Scheme, static_fp8, write_q4_pair
from reference import generate, open_llm
from tokenmill import _core
from tokenmill.errors import CheckpointError, EngineNotReadyError
from tower_models import TOWERS, random_image, reference_features, write_tower_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, published_names=True):
        folder = tmp_path_factory.mktemp(name)
        return folder, write_tower_model(folder, TOWERS[name], published_names)

    return save


def open_tower(folder, device="cpu", dtype="float32", **settings):
    usual = {"model": str(folder), "device": device, "dtype": dtype, "cpu_threads": 1}
    return _core.ImageEncoder(usual | settings)


def encode(tower, image):
    content = _core.SegmentContent("patches", image.patches, image.grid)
    values = np.frombuffer(tower.encode(content), np.float32)
    return values.reshape(-1, tower.info()["width"])


def error_of(ours, exact):
    assert ours.shape == exact.shape
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def test_every_tower_has_a_config():
    assert {kind for kind, _ in _core.TOWERS} == {it["model_type"] for it in TOWERS.values()}


@pytest.mark.parametrize("name", TOWERS)
def test_features_are_those_of_transformers(saved, name):
    folder, model = saved(name)
    tower = open_tower(folder)
    # Windows are cut short in both directions, and tables are stretched and shrunk.
    for grid in [(1, 6, 18), (2, 12, 6)] + [(1, 2, 2)] * name.startswith("qwen"):
        image = random_image(model, grid)
        assert error_of(encode(tower, image), reference_features(model, image)) < 1e-5


@pytest.mark.parametrize(
    "name", ["llava", "gemma3", "gemma4_clamped", "qwen2_5_vl", "qwen3_vl", "nemotron_h_omni"]
)
def test_in_bf16_and_with_the_names_of_transformers_5(saved, name, device):
    folder, model = saved(name, published_names=False)
    image = random_image(model)
    exact = reference_features(model, image)
    theirs = reference_features(copy.deepcopy(model).bfloat16(), image)
    ours = encode(open_tower(folder, device, "bfloat16"), image)
    assert error_of(ours, exact) < 1.5 * error_of(theirs, exact)


AWQ = Integers("awq", 16)
FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
QUANTISED = {
    "only_text": Scheme("awq", AWQ, {"visual": None}),
    "awq": Scheme("awq", AWQ, {r"attn\.(qkv|proj)|merger\.mlp": AWQ, "visual": None}),
    "fp8": Scheme("fp8", static_fp8, {r"attn\.(qkv|proj)": static_fp8}, FP8),
}


@pytest.mark.parametrize("scheme", QUANTISED)
def test_a_quantised_checkpoint_gives_the_features_of_its_values(saved, tmp_path, scheme):
    folder, model = saved("qwen2_5_vl")
    tensors = load_file(folder / "model.safetensors")
    pair = write_q4_pair(tmp_path, QUANTISED[scheme], TOWERS["qwen2_5_vl"], tensors)
    ours, twins = (encode(open_tower(one), random_image(model)) for one in pair)
    assert error_of(ours, twins) < 1e-5


def test_each_dequantised_layer_is_counted_once(saved, tmp_path, capfd):
    tensors = load_file(saved("qwen2_5_vl")[0] / "model.safetensors")
    scheme = Scheme("fp8", None, {r"attn\.qkv": static_fp8}, FP8)
    weight_bytes(write_q4_pair(tmp_path, scheme, TOWERS["qwen2_5_vl"], tensors)[0])
    assert " 3 FP8 layers run dequantised" in capfd.readouterr().err


def test_the_largest_image_fits_though_it_takes_several_uploads(saved):
    folder, model = saved("qwen2_5_vl")
    windows = {"vision_config": TOWERS["qwen2_5_vl"]["vision_config"] | {"depth": 1}}
    tower = open_tower(folder, max_image_tokens=1056, config_overrides=json.dumps(windows))
    image = random_image(model, (1, 66, 64))
    pixels = np.random.default_rng(0).integers(256, size=(33, 2, 3, 32, 2, 3, 3), dtype=np.uint8)
    planes = pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, 9)
    image.patches = planes.repeat(2, 2).reshape(-1, 54) / np.float32(128) - 1
    whole = encode(tower, image)
    content = _core.SegmentContent.of_pixels(
        [pixels.tobytes()], [1 / 128] * 3, [-1] * 3, image.grid
    )
    assert tower.encode(content) == whole.tobytes()
    # Its one layer has windows, so the last row of tokens sees only itself.
    image.patches, image.grid = image.patches[-128:], (1, 2, 64)
    assert error_of(whole[-32:], encode(tower, image)) < 1e-5


@pytest.mark.parametrize(
    ("name", "grid", "change", "message"),
    [
        ("llava", (1, 4, 9), None, "takes 1 x 6 x 6"),
        ("qwen3_vl", (1, 9, 8), None, "multiples of 2"),
        ("qwen3_vl", (1, -6, -12), None, "each must be from 1"),
        ("qwen3_vl", (3, 6, 12), None, "54 tokens.* 40.*max_image_tokens"),
        ("qwen3_vl", (1, 6, 10), None, "needs 60 rows of 54"),
        ("qwen3_vl", (1, 6, 12), lambda patches: patches * np.inf, "NaN or an infinity"),
        ("qwen3_vl", (1, 6, 12), lambda patches: patches.astype(np.float64), "float32"),
    ],
)
def test_patches_that_do_not_suit_are_refused(saved, name, grid, change, message):
    folder, model = saved(name)
    image = random_image(model)
    image.patches, image.grid = change(image.patches) if change else image.patches, grid
    with pytest.raises(ValueError, match=message):
        encode(open_tower(folder, max_image_tokens=40), image)


def test_pixels_that_do_not_suit_are_refused(saved):
    tower, picture = open_tower(saved("qwen3_vl")[0]), bytes(6 * 12 * 3)
    for pictures, scale, message in [
        ([picture[1:]], 1, "215 bytes of pixels, and needs pictures of 6 x 12 x 3, 2 to a frame"),
        ([picture] * 3, 1, "648 bytes"),
        ([], 1, "0 bytes"),
        ([picture], np.inf, "NaN or an infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            tower.encode(_core.SegmentContent.of_pixels(pictures, [scale] * 3, [0] * 3, (1, 2, 4)))


def weight_bytes(folder, **arguments):
    with open_llm(folder, **arguments) as llm:
        return llm.info["weight_bytes"]


@pytest.mark.parametrize(
    "arguments", [{}, {"quantization": "fp8"}, {"quantization": "fp8", "load_format": "dummy"}]
)
def test_the_tower_is_counted_and_stays_unquantised_unless_it_is_left_out(saved, arguments):
    folder, model = saved("qwen3_vl")
    stored = sum(values.nbytes for values in model.model.visual.parameters())
    text = weight_bytes(folder, language_model_only=True, **arguments)
    assert stored <= weight_bytes(folder, **arguments) - text < 1.05 * stored


@pytest.mark.parametrize("fault", ["layers.1.mlp.fc2.weight", "linear_2.bias", "pixtral"])
def test_the_text_model_runs_without_a_tower_that_cannot(saved, tmp_path, capfd, fault):
    folder, _ = saved("llava")
    config = copy.deepcopy(TOWERS["llava"])
    if fault == "pixtral":
        config["vision_config"]["model_type"] = fault
    tensors = load_file(folder / "model.safetensors")
    kept = {name: values for name, values in tensors.items() if not name.endswith(fault)}
    write_checkpoint(tmp_path, config, kept)
    assert weight_bytes(tmp_path) == weight_bytes(folder, language_model_only=True)
    [warning] = [line for line in capfd.readouterr().err.splitlines() if "without its" in line]
    assert fault in warning
    with pytest.raises(CheckpointError, match=f"no vision tower.*{fault}"):
        open_tower(tmp_path)


def test_discarded_weights_include_the_tower_which_an_update_may_name_either_way(saved):
    folder, model = saved("llava")
    state = list(model.state_dict().items())
    with open_llm(folder) as llm:
        expected = generate(llm, [[3, 4, 5]], 2)[0].logprobs
        engine = llm._dispatcher.engine
        engine.sleep(True, "discard")
        engine.wake_up(True, True)
        engine.update_weights([it for it in state if "vision" not in it[0]], False)
        with pytest.raises(EngineNotReadyError, match="vision_tower"):
            generate(llm, [[3]])
        engine.update_weights([it for it in state if "vision" in it[0]], False)
        assert generate(llm, [[3, 4, 5]], 2)[0].logprobs.equal(expected)

"""Files and arrays become the patches that transformers makes of them."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb
from transformers.image_utils import SizeDict

from image_models import FAMILIES, PAN_AND_SCAN, data_url, from_module, photo, saved
from tokenmill._images.families import make_processor
from tokenmill._images.layout import Run
from tokenmill._images.processor import Source
from tokenmill.inputs import load_image

SQUARE = {"patch_side": 3, "side": 6, "merge": 3, "max_tokens": 4}
QWEN = {"patch_side": 3, "patch_depth": 2, "merge": 2, "max_tokens": 99}
TOWERS = {
    **dict.fromkeys(("idefics3", "llava", "llava_siglip", "gemma3"), SQUARE),
    "gemma4": {"patch_side": 3, "side": 0, "merge": 3, "max_tokens": 280},
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl"), QWEN),
}
SIZES = [(1, 1), (18, 18), (15, 9), (9, 21), (54, 54), (400, 3), (2, 390), (37, 36)]
SIZES += np.random.default_rng(0).integers(4, 160, (12, 2)).tolist()


def processor_of(name, tower=(), video=(), **adjusted):
    *_, kind, settings = FAMILIES[name]
    settings = settings | {"image_processor_type": kind}
    config = {"model_type": name.removesuffix("_siglip")}
    return make_processor(
        Source(config, settings, dict(video), TOWERS[name] | dict(tower)), adjusted
    )


def patches_of(name, picture, colours):
    """As the engine cuts them, which the tests of whole models check."""
    values = np.asarray(picture) * np.array(colours.scale) + colours.shift
    merge = 2 if name.startswith("qwen") else 1
    cut = values.reshape(-1, merge, 3, picture.width // 3 // merge, merge, 3, 3)
    if name == "gemma4":
        return cut.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, 27)
    planes = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, 9)
    return planes.repeat(merge, 2).reshape(len(planes), -1)  # Qwen's are doubled in time too.


def reference_patches(name, image, **adjusted):
    *_, kind, settings = FAMILIES[name]
    reference = getattr(transformers, f"{kind}ImageProcessorPil")(**settings | adjusted)
    made = reference(image, return_tensors="pt")
    values = made["pixel_values"]
    if name == "gemma4":
        return 2 * values[made["image_position_ids"][..., 0] >= 0] - 1
    if name.startswith("qwen"):
        return values
    return torch.nn.functional.unfold(values.flatten(0, -4), 3, stride=3).mT.flatten(0, 1)


@pytest.mark.parametrize(
    ("name", "adjusted"),
    [(name, {}) for name in TOWERS]
    + [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 17}}),
        ("qwen2_5_vl", {"min_pixels": 700, "max_pixels": 900}),
        ("gemma3", PAN_AND_SCAN),
        ("gemma4", {"max_soft_tokens": 140}),
    ],
)
def test_patches_are_those_of_transformers(name, adjusted):
    processor = processor_of(name, **adjusted)
    for size in SIZES:
        image = photo(*size)
        patches = [patches_of(name, one, processor.colours) for one in processor.scaled(image)]
        runs = [one for one in processor.layout(processor.extent(size)) if isinstance(one, Run)]
        assert [len(one) for one in patches] == [np.prod(run.grid) for run in runs]
        expected = reference_patches(name, image, **adjusted).numpy()
        np.testing.assert_allclose(np.concatenate(patches), expected, atol=1e-6, err_msg=str(size))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_an_image_is_scaled_down_to_what_the_tower_has_room_for(name):
    processor = processor_of(name, {"max_tokens": 3})
    for size in SIZES:
        [run] = [one for one in processor.layout(processor.extent(size)) if isinstance(one, Run)]
        assert 1 <= run.length <= 3, size


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize(("name", "module"), [("qwen2_5_vl", "qwen2_vl"), ("qwen3_vl", "qwen3_vl")])
def test_a_video_is_resized_as_transformers_does(name, module, capped):
    """Its video processors need torchvision, whose resizing is this interpolation."""

    class Base:
        def resize(self, image, size, resample):
            return size.height, size.width

    own = f"Qwen{module[4]}VLVideoProcessor"
    names = from_module(f"{module}/video_processing_{module}", BaseVideoProcessor=Base)
    reference, areas = object.__new__(names[own]), {"shortest_edge": 300, "longest_edge": 9000}
    video = {"size": areas, "cap_pixels_per_frame": capped, "max_video_tokens": 50}
    processor = processor_of(name, {"max_tokens": 10**6}, video)
    for frames, *size in np.random.default_rng(0).integers(2, [40, 99, 99], (400, 3)).tolist():
        if name == "qwen2_5_vl" and min(size) < 4:
            continue  # transformers rounds such a side to nothing.
        shape = torch.empty(1, frames, 3, *size[::-1], device="meta")
        expected = reference.resize(shape, SizeDict(**areas), 3, 6, 2, capped, 50)
        assert processor.video_size(tuple(size), frames) == expected[::-1], (frames, size)
    frame = photo(8, 6).resize((90, 70))
    planes = torch.tensor(np.asarray(frame)).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(planes, (30, 42), mode="bicubic", antialias=True)
    ours = np.asarray(processor.scaled_frame(frame, (42, 30)))
    np.testing.assert_allclose(ours, expected[0].permute(1, 2, 0).int(), atol=1)


def test_a_video_in_one_run_is_scaled_down_as_a_whole():
    processor = processor_of("qwen2_5_vl")
    [run] = processor.video_layout(processor.video_size((60, 30), 19), 19, {})
    assert (run.grid, run.length) == ((10, 4, 8), 80)


def turned(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(photo(), kind, exif=exif)


def translucent(mode="RGBA"):
    image = photo()
    image.putalpha(photo(seed=1).convert("L"))
    return image.convert(mode)


FILES = {
    **{f"jpeg turned {at}": turned("JPEG", at) for at in range(1, 9)},
    **{f"{kind} turned": turned(kind, 6) for kind in ("PNG", "WEBP", "TIFF")},
    **{f"png {mode}": saved(photo().convert(mode)) for mode in ("1", "L", "P")},
    "progressive": saved(photo(), "JPEG", progressive=True),
    "cmyk": saved(photo().convert("CMYK"), "JPEG"),
    "alpha": saved(translucent()),
    "grey with alpha": saved(translucent("LA")),
    "webp with alpha": saved(translucent(), "WEBP"),
    "palette with a hole": saved(photo().convert("P"), transparency=3),
    "animation": saved(photo(), "GIF", save_all=True, append_images=[photo(seed=2)]),
    "bmp": saved(photo(), "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_have_them(name):
    opened = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name])))
    expected = convert_to_rgb(opened, return_numpy=True)
    for source in (FILES[name], data_url(FILES[name]), Image.open(io.BytesIO(FILES[name]))):
        np.testing.assert_array_equal(load_image(source), expected)


def test_other_forms_of_one_image(tmp_path):
    image = photo()
    image.save(path := tmp_path / "a b.png")
    values = np.array(image)
    planes = torch.tensor(values).permute(2, 0, 1)
    head, _, text = data_url(image).partition(",")
    loose = f"{head},{text[:60]}\r\n{text[60:]}".rstrip("=").replace("+", "%2B")
    for source in (
        path,
        str(path),
        path.as_uri(),
        loose,
        values,
        values / 255,
        planes,
        planes / 255,
    ):
        np.testing.assert_array_equal(load_image(source), values)


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">2I", width, height) + saved(photo())[24:29]
    return (
        saved(photo())[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(photo())[33:]
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of JPEG"),
        (saved(photo())[:900], "damaged: .*truncated"),
        (saved(photo(), "JPEG")[:900], "damaged: .*truncated"),
        (png_that_claims(8193, 8192), r"8193 x 8192 pixels, and the limit is 67108864"),
        (png_that_claims(10**5, 10**5), "too many pixels"),
        (saved(photo(201, 1)), "at most 200 times"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,é", "not valid base64"),
        ("/nowhere/cat.png", "there is no file"),
        (np.full((4, 5, 3), 2.0), "floats from 0 to 1"),
        (np.full((4, 5, 3), np.nan), "floats from 0 to 1"),
        (np.zeros((5, 5, 5), np.uint8), "channels"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        load_image(source)

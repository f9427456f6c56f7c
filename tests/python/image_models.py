"""Tiny models with towers, tokenizers and image settings, and transformers' processors for them."""

import ast
import base64
import contextlib
import functools
import io
import json
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from tokenizers import decoders, pre_tokenizers

import tiny
from tower_models import TOWERS, write_tower_model

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES]
SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SPECIAL += ["<start_of_image>", "<end_of_image>", "<soft>", "<|video|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = QWEN_IMAGE.replace("image", "video")
QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
GEMMA_TOKENS = {"image": "<soft>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
QWEN_2 = {"patch_size": 3, "min_pixels": 4 * 36, "max_pixels": 40 * 36}
QWEN_3 = {"patch_size": 3, "size": {"shortest_edge": 4 * 36, "longest_edge": 40 * 36}}
QWEN_3 |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]}
CROP = {"size": {"shortest_edge": 20}, "crop_size": {"height": 18, "width": 18}}
SQUARE = {"size": {"height": 18, "width": 18}}
IN_TILES = {"size": {"longest_edge": 54}, "max_image_size": {"longest_edge": 18}}
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 9}
PAN_AND_SCAN |= {"pan_and_scan_max_num_crops": 3, "pan_and_scan_min_ratio_to_activate": 1.3}
# The template's placeholder, the tokens in config.json, the image processor and its settings.
FAMILIES = {
    "idefics3": ("<image>", {"image": "<image>"}, "Idefics3", IN_TILES),
    "llava": ("<image>", {"image": "<image>"}, "CLIP", CROP),
    "llava_siglip": ("<image>", {"image": "<image>"}, "Llava", CROP | {"do_pad": True}),
    "gemma3": ("<start_of_image>", GEMMA_TOKENS, "Gemma3", SQUARE),
    "gemma4": ("<soft>", GEMMA_TOKENS, "Gemma4", {"patch_size": 3, "max_soft_tokens": 70}),
    "qwen2_vl": (QWEN_IMAGE, QWEN_TOKENS, "Qwen2VL", QWEN_2),
    "qwen2_5_vl": (QWEN_IMAGE, QWEN_TOKENS, "Qwen2VL", QWEN_2),
    "qwen3_vl": (QWEN_IMAGE, QWEN_TOKENS, "Qwen2VL", QWEN_3),
    "qwen3_5": (QWEN_IMAGE, QWEN_TOKENS, "Qwen2VL", QWEN_3),
}
# It marks each image that it places itself, and shows only text in a tool's result.
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% elif message.role == 'user' %}{% for part in message.content %}"
    "{% if part.type == 'image' %}#\nIMAGE{% elif part.type == 'video' %}VIDEO"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@functools.cache
def tokenizer():
    """Line ends merge, as Gemma's do."""
    made = tiny._finish(sorted(pre_tokenizers.ByteLevel.alphabet()), ["red", "ĊĊ"])
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    return made


def write_image_model(folder, name):
    """Returns transformers' model."""
    placeholder, tokens, kind, settings = FAMILIES[name]
    ids = {f"{key}_token_id": tokenizer().token_to_id(token) for key, token in tokens.items()}
    if name == "gemma3":
        ids |= {key.replace("_id", "_index"): token for key, token in ids.items()}
    text = TOWERS[name]["text_config"] | {"vocab_size": tiny.VOCAB}
    template = TEMPLATE.replace("IMAGE", placeholder).replace("VIDEO", QWEN_VIDEO)
    tiny.write_model(folder, tokenizer(), tokenizer_config={"chat_template": template})
    config = TOWERS[name] | ids | {"text_config": text}
    if name == "gemma4":  # with room for its least budget
        config["vision_config"] = config["vision_config"] | {"position_embedding_size": 210}
    model = write_tower_model(folder, config)
    stated = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    if name == "gemma4":  # as transformers 5 saves them
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": stated}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return model


def reference_processor(folder, name):
    """Without the parts for video and audio, which need torchvision."""
    _, tokens, kind, settings = FAMILIES[name]
    named = {f"{key}_token": token for key, token in tokens.items()}
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<global-img>")  # unused
    text = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, extra_special_tokens=named, pad_token="</s>"
    )
    image = getattr(transformers, f"{kind}ImageProcessorPil")(**json.loads(json.dumps(settings)))
    llava = {"patch_size": 3, "vision_feature_select_strategy": "full"}
    family, more = {
        "idefics3": ("Idefics3", {"image_seq_len": 4}),
        "llava": ("Llava", llava),
        "llava_siglip": ("Llava", llava),
        "gemma3": ("Gemma3", {"image_seq_length": 4}),
        "gemma4": ("Gemma4", {"feature_extractor": None, "video_processor": None}),
        "qwen2_vl": ("Qwen2VL", {}),
        "qwen2_5_vl": ("Qwen2_5_VL", {}),
    }.get(name, ("Qwen3VL", {}))

    class Processor(getattr(transformers, f"{family}Processor")):
        def check_argument_for_proper_class(self, *arguments):
            pass

    return Processor(
        image_processor=image, tokenizer=text, chat_template=text.chat_template, **more
    )


def from_module(path, **names):
    """What a module of transformers' models defines, without its imports of torchvision."""
    file = Path(transformers.__file__).parent / f"models/{path}.py"
    names["__package__"] = f"transformers.models.{file.parent.name}"
    given = dict(names)
    for node in ast.parse(file.read_text()).body:
        node.decorator_list = []
        with contextlib.suppress(ImportError, NameError):
            exec(compile(ast.Module([node], []), file, "exec"), names)
        names |= given
    return names


def photo(width=50, height=31, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(values)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def question(*parts):
    """Texts, images and ready parts."""

    def as_part(one):
        if isinstance(one, str):
            return {"type": "text", "text": one}
        return one if isinstance(one, dict) else {"type": "image", "image": one}

    return [{"role": "user", "content": list(map(as_part, parts))}]

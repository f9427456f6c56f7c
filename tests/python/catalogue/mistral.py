from catalogue.dense import wrapped
from checkpoints import make_config
from families import SMALL, TOWER

PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}
TEXT = make_config("mistral", **SMALL, head_dim=32, sliding_window=19)

CONFIGS = {"mistral3": wrapped("mistral3", TEXT, PIXTRAL, tie_word_embeddings=False)}

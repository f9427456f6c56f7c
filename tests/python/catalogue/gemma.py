from families import GEMMA

CONFIGS = {"gemma3_text_plain": GEMMA}

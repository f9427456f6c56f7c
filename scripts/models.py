"""Rewrites two tables in docs/models.md, and docs/spec-options.md: `python scripts/models.py`."""

import re
from collections.abc import Iterator
from pathlib import Path

from tokenmill import _core

DOCS = Path(__file__).parents[1] / "docs"
HEADER = "| Models | `model_type` |\n|---|---|\n"
TOWER_HEADER = "| Models | `model_type` | Tower |\n|---|---|---|\n"


def family_table() -> str:
    types: dict[str, list[str]] = {}
    for model_type, _, models in sorted(_core.FAMILIES):
        types.setdefault(models, []).append(f"`{model_type}`")
    rows = (
        f"| {models} | {', '.join(types[models])} |\n" for models in sorted(types, key=str.lower)
    )
    return HEADER + "".join(rows)


def tower_table() -> str:
    models = {model_type: name for model_type, _, name in _core.FAMILIES}
    rows = (f"| {models[kind]} | `{kind}` | {tower} |\n" for kind, tower in _core.TOWERS)
    return TOWER_HEADER + "".join(rows)


def with_table(page: str, header: str, table: str) -> str:
    before, rest = page.split(header)
    return before + table + re.sub(r"\A(\|.*\n)*", "", rest)


def option_tables() -> Iterator[str]:
    rows = _core.spec_file_options()
    for title in dict.fromkeys(row[0] for row in rows):
        yield f"## {title}\n\n| Option | Value | Meaning |\n|---|---|---|"
        for table, name, kind, meaning, inner in rows:
            if table == title:
                links = " and ".join(f"[{one}](#{one.lower().replace(' ', '-')})" for one in inner)
                if kind.startswith("one of "):
                    kind = re.sub(r"(\w+)", r"`\1`", kind.removeprefix("one of "))
                yield f"| `{name}` | {kind}{': ' if inner else ''}{links} | {meaning} |"
        yield ""


def pages() -> dict[Path, str]:
    """All else in the first is kept, and in the second what stands before the first section."""
    models, options = DOCS / "models.md", DOCS / "spec-options.md"
    page = with_table(models.read_text(), HEADER, family_table())
    return {
        models: with_table(page, TOWER_HEADER, tower_table()),
        options: options.read_text().split("## ")[0] + "\n".join(option_tables()),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)

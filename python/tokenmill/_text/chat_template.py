"""Checking and running a chat template. Jinja is imported on first use."""

import functools
import json
from pathlib import Path
from typing import Any


class JsonObject(dict[str, Any]):
    """A call's arguments. A template that prints them as they are prints JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def check_is_template(source: Any, where: str) -> None:
    """Any text is valid Jinja, and would be the whole prompt of every chat."""
    if not (isinstance(source, str) and "{" in source):
        raise ValueError(f"{where} takes a template's name or Jinja text, not {source!r:.200}")
    try:
        value = json.loads(source)
    except ValueError:
        return
    has_one = isinstance(value, dict) and "chat_template" in value
    advice = '; give the text under its "chat_template"' if has_one else ""
    raise ValueError(f"{where} holds JSON, not a Jinja template{advice}")


def check(source: str, where: str) -> None:
    """For a template that will serve every request."""
    import jinja2

    from tokenmill._text.jinja import compile_template

    check_is_template(source, where)
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{where}, line {error.lineno}: {error.message}") from None
    if "messages" not in variables_of(source):
        raise ValueError(f"{where} holds no Jinja template that reads the variable messages")


@functools.lru_cache(maxsize=16)
def variables_of(source: str) -> frozenset[str]:
    """Empty if it is not valid Jinja."""
    import jinja2.nodes

    from tokenmill._text.jinja import ENVIRONMENT

    try:
        return frozenset(one.name for one in ENVIRONMENT.parse(source).find_all(jinja2.nodes.Name))
    except jinja2.TemplateSyntaxError:
        return frozenset()


def render(source: str, variables: dict[str, Any]) -> str:
    from tokenmill._text.jinja import compile_template

    try:
        return compile_template(source).render(variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {error}") from error


def mistral_template(path: Path) -> str:
    """The template for the version of Mistral's format that this tokenizer file has."""
    try:
        from mistral_common.integrations.chat_templates import chat_templates
    except ModuleNotFoundError:
        raise ValueError(
            f"the model has no chat template; Mistral's library derives one from {path.name}: "
            "pip install 'tokenmill[mistral]'"
        ) from None
    try:
        source: str = chat_templates.convert_tokenizer_to_chat_template(path)
    except Exception as error:
        raise ValueError(
            f"the model has no chat template, and {path} gives none: {error}"
        ) from None
    return source

"""A request's tools, given to templates that do not simply read the variable `tools`."""

import json
from collections.abc import Callable
from typing import Any

from tokenmill._text import typescript_tools
from tokenmill._text.chat_template import variables_of
from tokenmill._text.template_probes import Message
from tokenmill._text.tool_formats import Form

Mark = Callable[
    [Any], Any
]  # `ControlTokens.mark`. Nothing else marks the texts that are made here.


def shows_tools(template: str) -> bool:
    return _takes_tools_in_variable(template) or _takes_tools_in_message(template)


def _takes_tools_in_variable(template: str) -> bool:
    return bool({"tools", "xml_tools", "tools_ts_str"} & variables_of(template))


def _takes_tools_in_message(template: str) -> bool:
    return "<|tool|>" in template and "'tools' in message" in template  # Phi-4-mini


def tool_variables(template: str, tools: list[Any], mark: Mark) -> dict[str, Any]:
    variables = {"tools": tools}
    if "xml_tools" in template:  # SmolLM3
        return variables | {"xml_tools": mark(tools)}
    if "tool_declare" not in template:
        return variables
    # Kimi's tokenizer would sort the keys.
    ordered = json.loads(json.dumps(tools, sort_keys=True))
    return {"tools": ordered, "tools_ts_str": mark(typescript_tools.declare(ordered))}


def with_declarations(
    messages: list[Message], template: str, tools: list[Any], form: Form, mark: Mark
) -> list[Message]:
    """For a template that takes its tools from the system message, or knows none."""
    if _takes_tools_in_variable(template):
        return messages
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    listed = json.dumps(mark(functions), ensure_ascii=False)
    has_system = messages[0]["role"] == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    if _takes_tools_in_message(template):
        text = system["content"] or "You are a helpful assistant with some tools."
        return [{"tools": listed, **system, "content": text}, *messages[has_system:]]
    example = form.write([("function_name", {"parameter": "value"})])
    offer = f"You can call these functions:\n{listed}\n\nWrite a call like this:\n{example}"
    text = "\n\n".join(filter(None, [system["content"], offer]))
    return [system | {"content": text}, *messages[has_system:]]


def with_all_keys(tool: Any) -> Any:
    """OpenAI lets a function leave out what some templates read without asking."""
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    parameters: dict[str, Any] = {"properties": {}}
    parameters |= function.get("parameters") or {"type": "object"}
    if isinstance(listed := parameters["properties"], dict):
        parameters["properties"] = {key: _with_default_as_text(listed[key]) for key in listed}
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return tool | {"function": function | filled}


def _with_default_as_text(schema: Any) -> Any:
    """gpt-oss's template adds the default of a choice to a string."""
    is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
    if not is_choice or isinstance(usual := schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(usual, ensure_ascii=False)}

"""Calls as each family of models writes them, and tools for them."""

import json

PARAMETERS = {
    "weather": {
        "properties": {
            "city": {"type": "string"},
            "note": {"type": "string"},
            "at": {"type": "object"},
            "days": {"type": "array"},
            "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "unit": {"enum": ["1", "2", 3]},
            "zip": {"allOf": [{"$ref": "#/$defs/Zip"}]},
        },
        "$defs": {"Zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "string"}]}},
    },
    "send": {
        "properties": {"to": {"type": "string"}, "body": {"type": "string"}},
        "required": ["to", "body"],
    },
    "now": {},
}


def dumped(value):
    return json.dumps(value, ensure_ascii=False)


def _objects(calls, key="arguments"):
    return [dumped({"name": name, key: arguments}) for name, arguments in calls]


def _plain(value):
    return value if isinstance(value, str) else dumped(value)


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in _objects(calls))


def qwen3_coder(*calls):
    return "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>\n{_plain(one)}\n</parameter>\n" for key, one in given.items())
        + "</function>\n</tool_call>"
        for name, given in calls
    )


def glm4(*calls, gap="\n"):
    """Its later templates leave the gaps out."""
    return gap.join(
        f"<tool_call>{name}{gap}"
        + "".join(
            f"<arg_key>{key}</arg_key>{gap}<arg_value>{_plain(one)}</arg_value>{gap}"
            for key, one in given.items()
        )
        + "</tool_call>"
        for name, given in calls
    )


def hy_v3_preview(*calls, end=""):
    run = "".join(
        f"<tool_call{end}>{name}<tool_sep{end}>\n"
        + "".join(
            f"<arg_key{end}>{key}</arg_key{end}>\n<arg_value{end}>{_plain(one)}</arg_value{end}>\n"
            for key, one in given.items()
        )
        + f"</tool_call{end}>\n"
        for name, given in calls
    )
    return f"<tool_calls{end}>\n{run}</tool_calls{end}>"


def hy_v3(*calls):
    return hy_v3_preview(*calls, end=":opensource")


def seed_oss(*calls):
    return "\n".join(
        f"<seed:tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={key}>{_plain(one)}</parameter>\n" for key, one in given.items())
        + "</function>\n</seed:tool_call>"
        for name, given in calls
    )


def internlm(*calls):
    objects = _objects(calls, "parameters")
    return "".join(f"<|action_start|><|plugin|>\n{one}<|action_end|>" for one in objects)


def llama3(*calls):
    return "; ".join(_objects(calls, "parameters"))


def mistral(*calls):
    return f"[TOOL_CALLS] [{', '.join(_objects(calls))}]"


def mistral_named(*calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{dumped(given)}" for name, given in calls)


def nemotron(*calls):
    return f"<TOOLCALL>[{', '.join(_objects(calls))}]</TOOLCALL>"


def _deepseek(calls, gap, call):
    def tag(name):
        return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")

    bodies = (call.format(name, tag("sep"), dumped(given)) for name, given in calls)
    run = gap.join(tag("call begin") + body + tag("call end") for body in bodies)
    return tag("calls begin") + run + tag("calls end")


def deepseek_v3(*calls):
    return _deepseek(calls, "\n", "function{1}{0}\n```json\n{2}\n```")


def deepseek_v31(*calls):
    return _deepseek(calls, "", "{0}{1}{2}")


def granite(*calls):
    return f"<|tool_call|>[{', '.join(_objects(calls))}]"


def phi4(*calls):
    return f"{granite(*calls)}<|/tool_call|>"


def functools(*calls):
    return granite(*calls).replace("<|tool_call|>", "functools", 1)


def kimi(*calls):
    run = "".join(
        f"<|tool_call_begin|>functions.{name}:{at}<|tool_call_argument_begin|>{dumped(given)}"
        "<|tool_call_end|>"
        for at, (name, given) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{run}<|tool_calls_section_end|>"


def minimax(*calls):
    run = "".join(
        f'<invoke name="{name}">\n'
        + "".join(f'<parameter name="{key}">{_plain(given[key])}</parameter>\n' for key in given)
        + "</invoke>\n"
        for name, given in calls
    )
    return f"<minimax:tool_call>\n{run}</minimax:tool_call>"


def _python(calls, spell):
    pairs = ((name, (f"{key}={spell(given[key])}" for key in given)) for name, given in calls)
    return [f"{name}({', '.join(arguments)})" for name, arguments in pairs]


def pythonic(*calls):
    return f"[{', '.join(_python(calls, repr))}]"


def lfm2(*calls):
    return f"<|tool_call_start|>{pythonic(*calls)}<|tool_call_end|>"


def olmo3(*calls):
    return "<function_calls>" + "\n".join(_python(calls, dumped)) + "</function_calls>"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumped(value)


def gemma4(*calls):
    return "".join(f"<|tool_call>call:{name}{_gemma(given)}<tool_call|>" for name, given in calls)


def _llama4(write):
    return lambda *calls: f"<|python_start|>{write(*calls)}<|python_end|>"


# Each --tool-parser, with the ways of writing that a grammar allows too.
WRITERS = {
    "deepseek_v3": [deepseek_v3],
    "deepseek_v31": [deepseek_v31],
    "functools": [functools],
    "gemma4": [gemma4],
    "glm4": [glm4, lambda *calls: glm4(*calls, gap="")],
    "granite": [granite],
    "hermes": [hermes],
    "hy_v3": [hy_v3],
    "hy_v3_preview": [hy_v3_preview],
    "internlm": [internlm],
    "kimi_k2": [kimi],
    "lfm2": [lfm2],
    "llama3": [llama3, lambda *calls: "<|python_tag|>" + llama3(*calls)],
    "llama4_json": [llama3, _llama4(llama3)],
    "llama4_pythonic": [pythonic, _llama4(pythonic)],
    "minimax_m2": [minimax],
    "mistral": [mistral, mistral_named],
    "nemotron": [nemotron],
    "olmo3": [olmo3],
    "phi4_mini_json": [phi4],
    "qwen3_coder": [qwen3_coder],
    "seed_oss": [seed_oss],
}
WAYS = [(parser, write) for parser, writers in WRITERS.items() for write in writers]

"""What the two protocols' requests share, and the chat request that each becomes."""

import abc
from typing import Any, NamedTuple

import pydantic

from tokenmill._options.settings import say_no_effect
from tokenmill._server import bodies
from tokenmill._server.reply import Json
from tokenmill._server.served_model import ServedModel
from tokenmill._text import reasoning, template_probes, template_switches


class Item(pydantic.BaseModel):
    """A part of the history. Clients send back ids, states and notes that no model reads."""

    model_config = pydantic.ConfigDict(strict=True, extra="ignore", defer_build=True)


class Thinking(NamedTuple):
    """What a request asks of the model's reasoning. None leaves it to the template."""

    is_on: bool | None = None
    effort: str | None = None
    budget: int | None = None  # tokens


class _ChatFields(bodies.Body):
    """These go to chat's body under the same names, and are checked there."""

    stream: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    ignore_eos: Any = None
    cache_salt: Any = None
    priority: Any = None


class AgentBody(_ChatFields, abc.ABC):
    chat_template_kwargs: dict[str, Any] | None = None

    @abc.abstractmethod
    def _chat_fields(self) -> Json:
        """At least `messages` and `tools`. A null is a field's default."""

    @abc.abstractmethod
    def _thinking(self) -> Thinking: ...

    def as_chat(self, model: ServedModel) -> Json:
        chat = {name: getattr(self, name) for name in _ChatFields.model_fields}
        chat |= self._chat_fields()
        template = model.tokenizer._choose_template(
            model.settings.chat_template, bool(chat["tools"])
        )
        # Chat reads special tokens in instructions as tokens, but agents quote users' files there.
        mark = model.tokenizer._control_tokens(template).mark
        for message in chat["messages"]:
            if message["role"] not in ("system", "developer"):
                continue
            if template_probes.moves_instructions(template):  # That would cost the cache each turn.
                message["role"] = "user"
            else:
                message["content"] = mark(message["content"])

        thinking = self._thinking()
        switch = template_switches.for_thinking(template, thinking.is_on)
        chat["chat_template_kwargs"] = {
            **template_switches.for_earlier_reasoning(template),
            **model.settings.chat_template_kwargs,
            **switch,
            **(self.chat_template_kwargs or {}),
        }
        is_least = thinking.is_on is False and "reasoning_effort" in template
        if effort := "none" if is_least else thinking.effort:
            chat["reasoning_effort"] = template_switches.nearest_effort(template, effort)
        budget = 0 if thinking.is_on is False and not switch else thinking.budget
        if budget is not None:
            if reasoning.choose_thinking(model.settings.reasoning_parser, template):
                chat["thinking_token_budget"] = budget
            else:
                say_no_effect("a request's limit on thinking, for a model that shows none,")
        return chat


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | {"strict": True} if strict else given}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}

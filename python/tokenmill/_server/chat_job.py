"""/v1/chat/completions."""

from tokenmill._recipe import Extras
from tokenmill._request_output import RequestOutput
from tokenmill._server import bodies, conversation, reasoning, tool_formats
from tokenmill._server.errors import invalid
from tokenmill._server.job import Job, Json
from tokenmill._server.keys import Caller
from tokenmill._server.logprobs import chat_logprobs
from tokenmill._server.reasoning import ReasoningParser, Thinking
from tokenmill._server.reply_grammar import Calls, reply_grammar
from tokenmill._server.sampling import format_grammar, sampling_params
from tokenmill._server.served_model import ServedModel
from tokenmill._server.tool_parser import ToolParser
from tokenmill._tokenizer import Tokenizer
from tokenmill.executor.result import CompletionOutput


class ChatJob(Job):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, sent: Json, caller: Caller) -> None:
        body = bodies.check(bodies.ChatBody, sent)
        model.check(body)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs: true")
        params = sampling_params(
            body,
            model.facts,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        tokenizer = model.tokenizer
        template = tokenizer._choose_template(model.settings.chat_template, bool(body.tools))
        self._calls = calls = _allowed_calls(body, template, model.settings.tool_parser)
        text = conversation.render(body, tokenizer, template)
        prompt = model.prompt(text, body.add_special_tokens, params.truncate_prompt_tokens)

        self._thinking = thinking = _thinking(body, text, model.settings.reasoning_parser)
        tags = [*(calls.format.tags if calls else ())]
        tags += [thinking.open, thinking.close] if thinking else []
        special = _special_tokens(tokenizer, tags)
        grammar = reply_grammar(format_grammar(body.response_format), calls, thinking, special)
        extras = Extras(grammar, frozenset(special.values()), body.continue_final_message)
        super().__init__(body, model, model.recipe(body, caller, params, extras), [prompt])
        self._replies: dict[int, _Reply] = {}

    def _choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json | None:
        message: Json = {}
        if index not in self._replies:
            self._replies[index] = _Reply(self._thinking, self._calls)
            message = {"role": "assistant", "content": ""}
        reply = self._replies[index]
        finish_reason: str | None = output.finish_reason
        message |= reply.read(output.text_diff, ended=finish_reason is not None)
        if finish_reason == "stop" and reply.has_calls:
            finish_reason = "tool_calls"
        logprobs = None
        if (top := self._params.logprobs) is not None:
            tokens = output.token_ids_diff
            logprobs = chat_logprobs(self._tokenizer, tokens, output.logprobs_diff, top)
        if not (message or finish_reason or (logprobs and logprobs["content"])):
            return None
        if not self.streams:
            for call in message.get("tool_calls", ()):
                del call["index"]
            if reply.has_calls:
                message["content"] = message["content"] or None
        return {
            "index": index,
            "delta" if self.streams else "message": message,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
            "stop_reason": output.stop_reason,
        }


class _Reply:
    """One choice's text, split into the fields of a message."""

    def __init__(self, thinking: Thinking | None, calls: Calls | None) -> None:
        self._reasoning = ReasoningParser(thinking) if thinking else None
        self._tools = calls and ToolParser(
            calls.format, {one.name: one.parameters or {} for one in calls.functions}
        )

    @property
    def has_calls(self) -> bool:
        return bool(self._tools and self._tools.count)

    def read(self, text: str, ended: bool) -> Json:
        fields: Json = {}
        if self._reasoning:
            fields["reasoning_content"], text = self._reasoning.feed(text, ended)
        if self._tools:
            text, fields["tool_calls"] = self._tools.feed(text, ended)
        fields["content"] = text
        return {name: value for name, value in fields.items() if value}


def _thinking(body: bodies.ChatBody, prompt: str, parser: str | None) -> Thinking | None:
    if parser is None:
        return None
    usual = reasoning.REASONING_PARSERS[parser]
    if body.continue_final_message:
        return reasoning.thinking_within(str(body.messages[-1]["content"]), usual)
    return reasoning.thinking_after(prompt, usual)


def _allowed_calls(body: bodies.ChatBody, template: str, parser: str | None) -> Calls | None:
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools or ()]
    if len({function.name for function in functions}) < len(functions):
        raise invalid("tools", "has two functions of one name")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, bodies.NamedToolChoice):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise invalid("tool_choice", "asks for a function that is not in tools")
    written = tool_formats.TOOL_FORMATS[parser] if parser else tool_formats.suggested_by(template)
    if choice == "auto" and (written is None or "tools" not in template):
        lack = "--chat-template that shows tools" if "tools" not in template else "--tool-parser"
        raise invalid(
            "tool_choice",
            f"'auto' needs a {lack} for this model; 'required' and a named function work without",
        )
    several = body.parallel_tool_calls and isinstance(choice, str)
    return Calls(written or tool_formats.PLAIN_JSON, functions, choice != "auto", several)


def _special_tokens(tokenizer: Tokenizer, tags: list[str]) -> dict[str, int]:
    return {tag: token for tag in tags if (token := tokenizer._special_id_of(tag)) is not None}

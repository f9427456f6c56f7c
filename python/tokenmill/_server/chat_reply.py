"""/v1/chat/completions."""

import functools

from tokenmill._request_output import RequestOutput
from tokenmill._requests.options import Extras
from tokenmill._server import bodies, conversation
from tokenmill._server.errors import invalid
from tokenmill._server.keys import Caller
from tokenmill._server.logprobs import chat_logprobs
from tokenmill._server.replies import reasoning, tool_formats
from tokenmill._server.replies.calls import Calls
from tokenmill._server.replies.grammar import reply_grammar
from tokenmill._server.replies.parser import ReplyParser
from tokenmill._server.replies.reasoning import Thinking
from tokenmill._server.replies.watchers import BudgetGate, ContentStops, ReasoningCount
from tokenmill._server.reply import Json, Reply
from tokenmill._server.sampling import format_grammar, sampling_params
from tokenmill._server.served_model import ServedModel
from tokenmill._text.detokenizer import Detokenizer
from tokenmill._text.tokenizer import Tokenizer
from tokenmill.executor.result import CompletionOutput


class ChatReply(Reply):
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
        answer = format_grammar(body.response_format)
        calls = _allowed_calls(body, template, model.settings.tool_parser, answer is not None)
        text = conversation.render(body, tokenizer, template)
        prompt = model.prompt(text, body.add_special_tokens, params.truncate_prompt_tokens)

        thinking = _thinking(body, text, model.settings.reasoning_parser)
        call_tags = calls.format.tags if calls else ()
        thinking_tags = (thinking.open, thinking.close) if thinking else ()
        special = _special_tokens(tokenizer, [*call_tags, *thinking_tags])
        shown = frozenset(special.values())

        def new_detokenizer() -> Detokenizer:
            detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, shown)
            detokenizer.follow(prompt if body.continue_final_message else [])
            return detokenizer

        self._new_detokenizer = new_detokenizer
        self._new_parser = new_parser = functools.partial(ReplyParser, thinking, calls)
        self._has_parts = has_parts = bool(thinking or calls)
        extras = Extras(
            reply_grammar(answer, calls, thinking, special),
            shown,
            body.continue_final_message,
            starts_thinking=bool(thinking and thinking.has_begun),
            may_end_thinking=BudgetGate(new_parser, new_detokenizer) if has_parts else None,
            stop_matcher=functools.partial(ContentStops, new_parser, call_tags)
            if has_parts
            else None,
        )
        super().__init__(body, model, model.options(body, caller, params, extras), [prompt])
        self._messages: dict[int, _Message | None] = {}

    def _choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json | None:
        message: Json = {}
        if index not in self._messages:
            has_parts = self._has_parts
            self._messages[index] = (
                _Message(self._new_parser(), self._new_detokenizer()) if has_parts else None
            )
            message = {"role": "assistant", "content": ""}
        parts = self._messages[index]
        fields = parts.read(output) if parts else {"content": output.text_diff}
        message |= {name: value for name, value in fields.items() if value}
        has_calls = parts is not None and parts.parser.has_calls
        finish_reason: str | None = output.finish_reason
        if finish_reason == "stop" and has_calls:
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
            if has_calls:
                message["content"] = message["content"] or None
        return {
            "index": index,
            "delta" if self.streams else "message": message,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
            "stop_reason": output.stop_reason,
        }

    def _usage(self) -> Json:
        tokens = sum(parts.count.tokens for parts in self._messages.values() if parts)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": tokens}}


class _Message:
    """One choice's text, split into the fields of a message."""

    def __init__(self, parser: ReplyParser, detokenizer: Detokenizer) -> None:
        self.parser = parser
        self.count = ReasoningCount(parser, detokenizer)

    def read(self, output: CompletionOutput) -> Json:
        thought, content, calls, _ = self.parser.feed(output.text_diff, output.finish_reason)
        self.count.add(output.token_ids_diff)
        return {"reasoning_content": thought, "tool_calls": calls, "content": content}


def _thinking(body: bodies.ChatBody, prompt: str, parser: str | None) -> Thinking | None:
    if parser is None:
        return None
    usual = reasoning.REASONING_PARSERS[parser]
    if body.continue_final_message:
        return reasoning.thinking_within(str(body.messages[-1]["content"]), usual)
    return reasoning.thinking_after(prompt, usual)


def _allowed_calls(
    body: bodies.ChatBody, template: str, parser: str | None, answer_has_grammar: bool
) -> Calls | None:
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
    written = tool_formats.choose_format(parser, template)
    if choice == "auto" and (written is None or "tools" not in template):
        lack = "--chat-template that shows tools" if "tools" not in template else "--tool-parser"
        raise invalid(
            "tool_choice",
            f"'auto' needs a {lack} for this model; 'required' and a named function work without",
        )
    several = body.parallel_tool_calls and isinstance(choice, str)
    written = written or tool_formats.PLAIN_JSON
    return Calls(written, functions, choice != "auto", several, answer_has_grammar)


def _special_tokens(tokenizer: Tokenizer, tags: list[str]) -> dict[str, int]:
    return {tag: token for tag in tags if (token := tokenizer._special_id_of(tag)) is not None}

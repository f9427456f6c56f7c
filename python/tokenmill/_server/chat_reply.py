"""/v1/chat/completions."""

import functools

from tokenmill._guided.grammars import is_tagged
from tokenmill._request_output import RequestOutput
from tokenmill._requests.options import Extras
from tokenmill._server import bodies, conversation
from tokenmill._server.errors import invalid
from tokenmill._server.keys import Caller
from tokenmill._server.logprobs import chat_logprobs
from tokenmill._server.replies import harmony
from tokenmill._server.replies.calls import Calls
from tokenmill._server.replies.layout import reply_layout
from tokenmill._server.replies.parser import Parser
from tokenmill._server.replies.watchers import BudgetGate, ContentStops, ReasoningCount
from tokenmill._server.reply import Json, Reply
from tokenmill._server.sampling import answer_grammar, sampling_params
from tokenmill._server.served_model import ServedModel
from tokenmill._text import reasoning, tool_formats
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.detokenizer import Detokenizer
from tokenmill.executor.result import CompletionOutput

_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
)  # vLLM has renamed it, and clients read either.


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
        answer = answer_grammar(body)
        written = tool_formats.choose_format(model.settings.tool_parser, template)
        usual = reasoning.choose_thinking(model.settings.reasoning_parser, template)
        if usual is reasoning.HARMONY and body.reasoning_effort not in (None, *harmony.EFFORTS):
            raise invalid("reasoning_effort", f"must be one of {', '.join(harmony.EFFORTS)}")
        calls = _allowed_calls(body, written, answer is not None and not is_tagged(answer))
        if calls and calls.have_grammar and is_tagged(answer):
            raise invalid(
                "structural_tag",
                "is the grammar of the calls too, so it does not go with a forced tool_choice, "
                "a strict function or parallel_tool_calls: false",
            )
        text = _render(model, body)
        expanded = None
        if text.media:
            expanded = model.with_images(text, body, caller.salt(body.cache_salt), must_fit=True)
            expanded.refuse_cut(params.truncate_prompt_tokens)
            prompt = expanded.ids
        else:
            prompt = model.prompt(text, body.add_special_tokens, params.truncate_prompt_tokens)

        continued = str(body.messages[-1]["content"]) if body.continue_final_message else None
        layout = reply_layout(tokenizer, usual, calls, text, continued)

        def new_detokenizer() -> Detokenizer:
            skips = params.skip_special_tokens
            detokenizer = Detokenizer(tokenizer, skips, layout.shown, layout.signed)
            detokenizer.follow(prompt if body.continue_final_message else [])
            return detokenizer

        self._new_detokenizer = new_detokenizer
        self._new_parser = new_parser = layout.new_parser
        call_tags = calls.format.tags if calls else ()
        extras = Extras(
            layout.grammar(answer),
            layout.shown,
            layout.signed,
            template,
            usual,
            continues_prompt=body.continue_final_message,
            starts_thinking=layout.starts_thinking,
            may_end_thinking=new_parser and BudgetGate(new_parser, new_detokenizer),
            stop_matcher=new_parser and functools.partial(ContentStops, new_parser, call_tags),
        )
        super().__init__(body, model, model.options(body, caller, params, extras), [prompt])
        self.requests[0]._expanded = expanded
        self._messages: dict[int, _Message | None] = {}
        self._returns_ids = body.return_token_ids
        self._names_by_id = body.return_tokens_as_token_ids
        self._hides_reasoning = not body.include_reasoning
        if body.return_token_ids:
            self._first_fields = {"prompt_token_ids": prompt}

    def _choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json | None:
        message: Json = {}
        if index not in self._messages:
            new_parser = self._new_parser
            self._messages[index] = new_parser and _Message(new_parser(), self._new_detokenizer())
            message = {"role": "assistant", "content": ""}
        parts = self._messages[index]
        fields = parts.read(output) if parts else {"content": output.text_diff}
        if self._hides_reasoning:
            fields |= dict.fromkeys(_REASONING_FIELDS)
        message |= {name: value for name, value in fields.items() if value}
        has_calls = parts is not None and parts.parser.has_calls
        finish_reason: str | None = output.finish_reason
        if finish_reason == "stop" and has_calls:
            finish_reason = "tool_calls"
        logprobs = None
        if (top := self._params.logprobs) is not None:
            tokens = output.token_ids_diff
            logprobs = chat_logprobs(
                self._tokenizer, tokens, output.logprobs_diff, top, self._names_by_id
            )
        ids = {"token_ids": output.token_ids_diff} if self._returns_ids else {}
        has_tokens = ids.get("token_ids") or (logprobs and logprobs["content"])
        if not (message or finish_reason or has_tokens):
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
            **ids,
        }

    def _usage(self) -> Json:
        tokens = sum(parts.count.tokens for parts in self._messages.values() if parts)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": tokens}}


class _Message:
    """One choice's text, split into the fields of a message."""

    def __init__(self, parser: Parser, detokenizer: Detokenizer) -> None:
        self.parser = parser
        self.count = ReasoningCount(parser, detokenizer)

    def read(self, output: CompletionOutput) -> Json:
        thought, content, calls, _ = self.parser.feed(output.text_diff, output.finish_reason)
        self.count.add(output.token_ids_diff)
        return dict.fromkeys(_REASONING_FIELDS, thought) | {"tool_calls": calls, "content": content}


def prompt_tokens(
    model: ServedModel, body: bodies.ChatBody, caller: Caller | None = None
) -> list[int]:
    """What a chat request would give the model, even if it is too long."""
    if (text := _render(model, body)).media:
        salt = caller.salt(body.cache_salt) if caller else None
        return model.with_images(text, body, salt, must_fit=False).ids
    return model.tokenizer.encode(text, body.add_special_tokens)


def _render(model: ServedModel, body: bodies.ChatBody) -> ChatPrompt:
    settings, tokenizer = model.settings, model.tokenizer
    template = tokenizer._choose_template(settings.chat_template, bool(body.tools))
    written = tool_formats.choose_format(settings.tool_parser, template)
    body.chat_template_kwargs = settings.chat_template_kwargs | (body.chat_template_kwargs or {})
    return conversation.render(body, model.facts, template, written)


def _allowed_calls(
    body: bodies.ChatBody, written: tool_formats.ToolFormat | None, answer_has_grammar: bool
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
    if choice == "auto" and written is None:
        raise invalid(
            "tool_choice",
            "'auto' needs a --tool-parser, since this model's chat template has no format for "
            "calls; 'required' and a named function work without",
        )
    several = body.parallel_tool_calls and isinstance(choice, str)
    written = written or tool_formats.PLAIN_JSON
    return Calls(written, functions, choice != "auto", several, answer_has_grammar)

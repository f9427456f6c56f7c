"""`tokenmill generate` and `tokenmill chat`."""

import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from tokenmill import LLM, RequestOutput, SamplingParams, _log
from tokenmill._cli.options import (
    EngineFlags,
    LogLevel,
    load,
    set_log_level,
    with_flag_groups,
    with_flags_of,
)
from tokenmill._images.media import MediaPrompt
from tokenmill._server.replies.layout import reply_layout
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.conversation import render_chat
from tokenmill._text.detokenizer import Detokenizer
from tokenmill._text.reasoning import choose_thinking

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Messages = list[dict[str, Any]]
System = Annotated[str | None, Option(help="The system message.")]
Images = Annotated[
    list[str] | None,
    Option("--image", metavar="FILE", help="A file or a URL to ask about; repeatable."),
]


@dataclass
class ModelFlags:
    model: Annotated[str, Option("--model", "-m", help="A folder or a Hub id.")] = DEFAULT_MODEL
    revision: Annotated[str | None, Option(help="The Hub's branch, tag or commit.")] = None
    log_level: LogLevel = None

    def load(self, engine: EngineFlags, sequences: int) -> LLM:
        set_log_level(self.log_level)
        defaults = {"max_batch_size": min(sequences, 256)}
        return load(self.model, engine.llm_arguments(defaults, revision=self.revision))


@dataclass
@with_flags_of(SamplingParams)
class SamplingFlags:
    max_tokens: Annotated[int, Option(help="The longest reply.")] = 512
    stop: Annotated[list[str] | None, Option(help="End at this text; repeatable.")] = None

    def params(self) -> SamplingParams:
        return SamplingParams(**vars(self))


@with_flag_groups
def generate(
    *,
    prompts: Annotated[
        list[str] | None, Argument(help="One or more prompts. Default: standard input.")
    ] = None,
    model: ModelFlags,
    chat: Annotated[
        bool, Option("--chat", help="Answer each prompt through the model's chat template.")
    ] = False,
    system: System = None,
    images: Images = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Continue a prompt, or answer it with --chat. --image implies --chat."""
    chat = chat or bool(images)
    if system is not None and not chat:
        raise ValueError("--system needs --chat")
    if not prompts and sys.stdin.isatty():
        raise ValueError('give a prompt: tokenmill generate --chat "Why is the sky blue?"')
    prompts = prompts or [_as_typed(sys.stdin.read())]
    if "" in prompts:
        raise ValueError("a prompt is empty")
    params, shown = sampling.params(), _image_parts(images)
    with model.load(engine, len(prompts)) as llm:
        inputs = [
            _render(llm, _turn(_opening(system), text, shown)) if chat else text for text in prompts
        ]
        streams = [llm.generate_async(prompt, params, streaming=True) for prompt in inputs]
        for index, stream in enumerate(streams):
            if index:
                print()
            _print_stream(llm, stream, params, [])


@with_flag_groups
def chat(
    *,
    model: ModelFlags,
    system: System = None,
    images: Images = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Talk with a model. /reset forgets the conversation; /exit or Ctrl-D leaves."""
    params, shown = sampling.params(), _image_parts(images)
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives input() editing and history.
    with model.load(engine, 1) as llm:
        history = _opening(system)
        # A model that cannot chat, or an image that it cannot read, shows before any typing.
        _render(llm, _turn(history, "Hello", shown))
        if interactive:
            print("/reset forgets the conversation, Ctrl-C stops a reply, Ctrl-D leaves.")
        while (line := _read_line(interactive)) not in (None, "/exit", "/quit"):
            if line == "/reset":
                history = _opening(system)
            elif line:
                try:
                    history = _reply(llm, _turn(history, line, shown), params, interactive)
                except ValueError as error:
                    if not interactive:
                        raise
                    print(f"tokenmill: error: {error}", file=sys.stderr)


def _as_typed(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")


def _read_line(interactive: bool) -> str | None:
    try:
        return _as_typed(input("\n> " if interactive else "")).strip()
    except EOFError:
        if interactive:
            print()
        return None


def _opening(system: str | None) -> Messages:
    return [] if system is None else [{"role": "system", "content": system}]


def _image_parts(sources: list[str] | None) -> Messages:
    if not sources:
        return []
    from tokenmill._images.urls import read_url

    return [{"type": "image", "image": read_url(source, None)} for source in sources]


def _turn(history: Messages, text: str, images: Messages) -> Messages:
    """The images go with a conversation's first question."""
    shows = images and all(message["role"] == "system" for message in history)
    content = [*images, {"type": "text", "text": text}] if shows else text
    return [*history, {"role": "user", "content": content}]


def _render(llm: LLM, messages: Messages) -> Any:
    tokenizer = llm._model.need_tokenizer("chat")
    text = render_chat(
        tokenizer, messages, None, llm._model.placeholder, add_generation_prompt=True
    )
    if text.media:
        ids = llm._model.media.expand(MediaPrompt(text, text.media), llm._model.need_tokenizer).ids
        return {"prompt": text, "prompt_token_ids": ids}
    return {"prompt": text, "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}


def _reply(llm: LLM, messages: Messages, params: SamplingParams, interactive: bool) -> Messages:
    """Prints the answer and returns the conversation with it, less old turns that do not fit."""
    limit = llm.info["max_seq_len"]
    room = limit - min(params.max_tokens or limit, limit // 2)
    first = 1 if messages[0]["role"] == "system" else 0
    prompt = _render(llm, messages)
    while len(prompt["prompt_token_ids"]) > room and len(messages) > first + 1:
        _log.warning(f"the model holds {limit} tokens: forgetting the oldest exchange")
        del messages[first : first + 2]
        prompt = _render(llm, messages)
    stream = llm.generate_async(prompt, params, streaming=True)
    answer: list[str] = []
    try:
        _print_stream(llm, stream, params, answer)
    except KeyboardInterrupt:
        stream.abort()
        if not interactive:
            raise
    return [*messages, {"role": "assistant", "content": "".join(answer)}]


def _answer_of(llm: LLM, stream: RequestOutput) -> Iterator[str]:
    """Reasoning between special tokens, which the text would not show, goes to standard error."""
    prompt, tokenizer, layout = stream.prompt, llm.tokenizer, None
    if isinstance(prompt, ChatPrompt) and tokenizer:
        layout = reply_layout(tokenizer, choose_thinking(None, prompt.template), None, prompt)
    if not (tokenizer and layout and layout.new_parser and layout.shown):
        yield from (news.outputs[0].text_diff for news in stream)
        return
    parser = layout.new_parser()
    detokenizer = Detokenizer(tokenizer, True, layout.shown, layout.signed)
    line_end = ""
    for news in stream:
        output = news.outputs[0]
        text = "".join(map(detokenizer.add, output.token_ids_diff))
        text += detokenizer.flush() if output.finish_reason else ""
        thought, content, *_ = parser.feed(text, output.finish_reason)
        line_end = "\n" if thought else line_end
        print(thought, end=line_end if content else "", file=sys.stderr, flush=True)
        line_end = "" if content else line_end
        yield content


def _print_stream(llm: LLM, stream: RequestOutput, params: SamplingParams, into: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal may lack some of the characters.
    try:
        for text in _answer_of(llm, stream):
            into.append(text)
            print(text, end="", flush=True)
    finally:
        print(flush=True)
    output = stream.outputs[0]
    if output.finish_reason == "length":
        limit = "--max-tokens" if output.length == params.max_tokens else "the longest sequence"
        _log.info(f"stopped after {output.length} tokens, at {limit}")

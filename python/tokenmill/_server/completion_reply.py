"""/v1/completions."""

from typing import Any

from tokenmill._request_output import RequestOutput
from tokenmill._requests.options import Extras
from tokenmill._server import bodies
from tokenmill._server.errors import invalid
from tokenmill._server.keys import Caller
from tokenmill._server.logprobs import completion_logprobs
from tokenmill._server.reply import Json, Reply
from tokenmill._server.sampling import answer_grammar, sampling_params
from tokenmill._server.served_model import ServedModel
from tokenmill._server.text_offsets import TextOffsets, offsets_in_given
from tokenmill._text.detokenizer import decode_whole
from tokenmill.executor.result import CompletionOutput


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, sent: Json, caller: Caller) -> None:
        body = bodies.check(bodies.CompletionBody, sent)
        given = _prompts(body.prompt)
        model.check(body, len(given))
        params = sampling_params(
            body,
            model.facts,
            max_tokens=body.max_tokens or 1,  # The engine makes a token, which is then left out.
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        keep = params.truncate_prompt_tokens
        prompts = [model.prompt(one, body.add_special_tokens, keep) for one in given]
        extras = Extras(answer_grammar(body), continues_prompt=True)
        super().__init__(body, model, model.options(body, caller, params, extras), prompts)
        self._echo = body.echo
        self._returns_ids = body.return_token_ids
        self._names_by_id = body.return_tokens_as_token_ids
        self._texts = [one if isinstance(one, str) and not keep else None for one in given]
        self._only_scores = body.max_tokens == 0
        self._framed = body.add_special_tokens
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by prompt
        self._offsets: dict[int, TextOffsets] = {}  # by choice

    def _generated(self, output: CompletionOutput) -> int:
        return 0 if self._only_scores else output.length

    def _choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json | None:
        text, tokens, positions = output.text_diff, output.token_ids_diff, output.logprobs_diff
        finish_reason, stop_reason = output.finish_reason, output.stop_reason
        if self._only_scores:
            text, tokens, positions, stop_reason = "", [], [], None
            finish_reason = finish_reason and "length"
        ids: Json = {"token_ids": tokens} if self._returns_ids else {}
        if not (text or positions or finish_reason or ids.get("token_ids")):
            return None
        is_first = index not in self._offsets
        prompt, scores = request.prompt_token_ids, self._params.logprobs is not None
        if ids and is_first:
            ids["prompt_token_ids"] = prompt
        echoes = is_first and self._echo
        echo, offsets = self._echo_of(index // self._params.n, prompt) if echoes else ("", [])
        if is_first:
            self._offsets[index] = TextOffsets(
                self._tokenizer,
                self._params.skip_special_tokens,
                after=prompt,
                start=len(echo),
            )
        logprobs = None
        if scores:
            offsets = offsets + self._offsets[index].locate(tokens)
            if echoes:
                tokens = prompt + tokens
                positions = [None, *output.prompt_logprobs[:-1], *positions]
            logprobs = completion_logprobs(
                self._tokenizer, tokens, positions, offsets, self._names_by_id
            )
        return {
            "index": index,
            "text": echo + text,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
            **ids,
        }

    def _echo_of(self, number: int, prompt: list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and its tokens' offsets if they are asked for."""
        if number not in self._echoes:
            tokenizer, skip = self._tokenizer, self._params.skip_special_tokens
            given = self._texts[number]
            text = given or decode_whole(tokenizer, prompt, skip)
            if self._params.logprobs is None:
                offsets = []
            elif given:
                offsets = offsets_in_given(tokenizer, prompt, text, self._framed)
            else:
                offsets = TextOffsets(tokenizer, skip).locate(prompt)
            self._echoes[number] = text, offsets
        return self._echoes[number]


def _prompts(given: str | list[Any]) -> list[Any]:
    prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
    for prompt in prompts:
        if prompt in ("", []):
            raise invalid("prompt", "is empty")
        # A loop in Python, unlike map(), lets other threads run among millions of ids.
        are_ids = type(prompt) is list and all(type(one) is int for one in prompt)
        if not (are_ids or type(prompt) is str):
            raise invalid("prompt", "must be text, a list of token ids, or a list of either")
    return prompts

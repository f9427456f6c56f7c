"""/v1/completions."""

from typing import Any

from tokenmill._recipe import Extras
from tokenmill._request_output import RequestOutput
from tokenmill._server import bodies
from tokenmill._server.errors import invalid
from tokenmill._server.job import Job, Json
from tokenmill._server.keys import Caller
from tokenmill._server.logprobs import CompletionLogprobs
from tokenmill._server.sampling import format_grammar, sampling_params
from tokenmill._server.served_model import ServedModel
from tokenmill.executor.result import CompletionOutput


class CompletionJob(Job):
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
        grammar = format_grammar(body.response_format)
        extras = Extras(grammar, continues_prompt=grammar is None)
        super().__init__(body, model, model.recipe(body, caller, params, extras), prompts)
        self._echo = body.echo
        self._texts = [one if isinstance(one, str) and not keep else None for one in given]
        self._only_scores = body.max_tokens == 0
        self._begun: dict[int, CompletionLogprobs] = {}

    def _generated(self, output: CompletionOutput) -> int:
        return 0 if self._only_scores else output.length

    def _choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json | None:
        text, tokens, positions = output.text_diff, output.token_ids_diff, output.logprobs_diff
        finish_reason, stop_reason = output.finish_reason, output.stop_reason
        if self._only_scores:
            text, tokens, positions, stop_reason = "", [], [], None
            finish_reason = finish_reason and "length"
        if not (text or positions or finish_reason):
            return None
        skip = self._params.skip_special_tokens
        if index not in self._begun:
            self._begun[index] = CompletionLogprobs(self._tokenizer)
            if self._echo:
                prompt = request.prompt_token_ids
                echo = self._texts[index // self._params.n] or self._tokenizer.decode(prompt, skip)
                text, tokens = echo + text, prompt + tokens
                positions = [None, *output.prompt_logprobs[:-1], *positions]
        logprobs = None
        if self._params.logprobs is not None:
            logprobs = self._begun[index].describe(tokens, positions, skip)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
        }


def _prompts(given: str | list[Any]) -> list[Any]:
    prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
    for prompt in prompts:
        if prompt in ("", []):
            raise invalid("prompt", "is empty")
        if not (type(prompt) is str or (type(prompt) is list and set(map(type, prompt)) == {int})):
            raise invalid("prompt", "must be text, a list of token ids, or a list of either")
    return prompts

"""The flags of `tokenmill serve` that make its `ServerSettings`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from tokenmill._cli.vllm_flags import JsonObjects, json_flag, merged_objects
from tokenmill._files import find_adapter, read_text, user_path
from tokenmill._server.settings import RESERVED_VARIABLES, ServerSettings
from tokenmill._text.chat_template import check
from tokenmill._text.reasoning import REASONING_PARSERS
from tokenmill._text.tool_formats import TOOL_FORMATS

KEY_VARIABLES = ["TOKENMILL_API_KEY", "VLLM_API_KEY"]
ToolParserName: Any = Literal[("auto", *sorted(TOOL_FORMATS))]
ReasoningParserName: Any = Literal[("auto", "none", *sorted(REASONING_PARSERS))]


@dataclass
class ServerFlags:
    served_model_name: Annotated[
        list[str] | None,
        Option(help="The names that clients use. Default: the id or the folder's name."),
    ] = None
    lora_modules: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="Adapters to load at the start.")
    ] = None
    api_key: Annotated[
        list[str] | None,
        Option(envvar=KEY_VARIABLES, help="A key that clients must send; repeatable."),
    ] = None
    api_key_file: Annotated[Path | None, Option(help="More keys, one a line.")] = None
    operator_key: Annotated[
        str | None,
        Option(envvar="TOKENMILL_OPERATOR_KEY", help="For adapters, training and statistics."),
    ] = None
    chat_template: Annotated[
        str | None, Option(help="A Jinja file, or its text, in place of the model's template.")
    ] = None
    default_chat_template_kwargs: JsonObjects = json_flag(
        "The template's variables, unless a request gives them."
    )
    tool_parser: Annotated[
        ToolParserName | None,
        Option(
            "--tool-parser",
            "--tool-call-parser",
            metavar="NAME",
            help="Default: what the chat template suggests.",
        ),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParserName | None,
        Option(metavar="NAME", help="Gives reasoning a field of its own: auto, none or a format."),
    ] = None
    openai_token_ids: Annotated[
        bool,
        Option("--openai-token-ids", help="/v1/embeddings takes OpenAI's ids, as from LangChain."),
    ] = False
    log_requests: Annotated[
        bool,
        Option(
            "--enable-log-requests/--disable-log-requests",
            " /--no-enable-log-requests",
            " /--disable-uvicorn-access-log",
            help="A line for each request, without its text.",
        ),
    ] = ServerSettings.log_requests
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = (
        ServerSettings.max_body_bytes
    )
    max_image_bytes: Annotated[
        int, Option(min=1, help="Host memory for the scaled images of open requests.")
    ] = ServerSettings.max_image_bytes
    max_stored_response_bytes: Annotated[
        int, Option(min=0, help="Memory for the conversations that previous_response_id names.")
    ] = ServerSettings.max_stored_response_bytes
    max_choices: Annotated[int, Option(min=1, help="A request's prompts times its n.")] = (
        ServerSettings.max_choices
    )
    client_timeout: Annotated[
        float, Option(min=0.01, max=1e6, help="Seconds for a client to send, or to resume reading.")
    ] = ServerSettings.client_timeout
    drain_timeout: Annotated[
        float, Option(min=0, max=1e6, help="Seconds for open requests to finish after SIGTERM.")
    ] = ServerSettings.drain_timeout

    def settings(self, model: str) -> ServerSettings:
        folder = user_path(model)
        name = Path(os.path.normpath(folder.absolute())).name if folder.is_dir() else model
        if self.operator_key is not None:
            _check_key(self.operator_key, "--operator-key")
        variables = merged_objects(
            self.default_chat_template_kwargs, "--default-chat-template-kwargs"
        )
        if clash := RESERVED_VARIABLES & variables.keys():
            raise ValueError(f"--default-chat-template-kwargs cannot set {min(clash)}")
        names = tuple(dict.fromkeys(filter(None, self.served_model_name or ())))
        return ServerSettings(
            model_names=names or (name,),
            unlisted_names=() if names else (model,),
            adapters=tuple(map(_adapter, self.lora_modules or ())),
            api_keys=self._api_keys(),
            operator_key=self.operator_key,
            chat_template=_read_template(self.chat_template) if self.chat_template else None,
            chat_template_kwargs=variables,
            tool_parser=self.tool_parser,
            reasoning_parser=self.reasoning_parser,
            openai_token_ids=self.openai_token_ids,
            log_requests=self.log_requests,
            max_body_bytes=self.max_body_bytes,
            max_image_bytes=self.max_image_bytes,
            max_stored_response_bytes=self.max_stored_response_bytes,
            max_choices=self.max_choices,
            client_timeout=self.client_timeout,
            drain_timeout=self.drain_timeout,
        )

    def _api_keys(self) -> tuple[str, ...]:
        """A key that came out empty must not leave the server open."""
        keys = [_check_key(key, "--api-key") for key in self.api_key or ()]
        for variable in KEY_VARIABLES:
            if not keys and variable in os.environ:
                raise ValueError(f"{variable} is empty: give it a key, or unset it")
        if self.api_key_file:
            lines = [line.strip() for line in read_text(self.api_key_file).split("\n")]
            listed = [
                _check_key(line, f"{self.api_key_file}, line {number}")
                for number, line in enumerate(lines, 1)
                if line and not line.startswith("#")
            ]
            if not listed:
                raise ValueError(f"{self.api_key_file} holds no key")
            keys += listed
        return tuple(keys)


def _check_key(key: str, where: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        raise ValueError(f"{where}: a key is one or more ASCII characters, without spaces")
    return key


def _adapter(given: str) -> tuple[str, str]:
    """Its name and folder, from NAME=PATH or from vLLM's JSON."""
    name, _, source = given.partition("=")
    if given.lstrip().startswith("{"):
        fields = merged_objects([given], "--lora-modules")
        fields.pop("base_model_name", None)  # It only labels the adapter.
        name, source = fields.pop("name", ""), fields.pop("path", "")
        if fields:
            raise ValueError(f"--lora-modules takes name and path, and not {min(fields)}")
    if not all(isinstance(part, str) and part for part in (name, source)):
        raise ValueError(f"--lora-modules takes NAME=PATH, not {given!r}")
    if not (folder := find_adapter(source)).is_dir():
        raise ValueError(f"--lora-modules: there is no folder {folder}")
    return name, str(folder)


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        check(given, "--chat-template")
        return given
    path = Path(given)
    if "{" not in (source := read_text(path)):
        raise ValueError(f"{path} holds no Jinja template")
    check(source, str(path))
    return source

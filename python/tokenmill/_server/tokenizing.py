"""/tokenize."""

from tokenmill._server import bodies
from tokenmill._server.chat_reply import prompt_tokens
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.served_model import ServedModel


def tokenize(model: ServedModel, sent: Json, caller: Caller) -> Json:
    """Of a `prompt`, or of a chat request's `messages` and `tools`."""
    model = model.named_in(sent)
    if sent.get("messages") is None:
        body = bodies.check(bodies.TokenizeBody, sent)
        model.check(body)
        tokens = model.tokenizer.encode(body.prompt, body.add_special_tokens)
    else:
        chat = bodies.check(bodies.TokenizeChatBody, sent)
        model.check(chat)
        tokens = prompt_tokens(model, chat, caller)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_seq_len}

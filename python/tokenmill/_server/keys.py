"""Who may call, and whose cached prefixes they share."""

import hashlib
from typing import NamedTuple

from starlette.datastructures import Headers

from tokenmill._server.errors import ApiError
from tokenmill._server.settings import ServerSettings

_NO_KEY = "send an API key: 'Authorization: Bearer KEY' or 'x-api-key: KEY'"


class Caller(NamedTuple):
    identity: bytes  # the digest of a key; empty without one
    is_operator: bool

    def salt(self, own: str | None) -> str | None:
        """No choice of `own` gives another caller's salt."""
        if not self.identity and own is None:
            return None
        scope = self.identity or bytes(32)
        return hashlib.sha256(scope + (own or "").encode()).hexdigest()


class Keys:
    """Keys are compared by digest, so the time that takes says nothing about them."""

    def __init__(self, settings: ServerSettings) -> None:
        self._users = {_digest(key) for key in settings.api_keys}
        self._operator = settings.operator_key and _digest(settings.operator_key)

    def identify(self, headers: Headers) -> Caller:
        """Anthropic's clients can send a key in each of two headers. One right key is enough."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [_digest(key.strip()) for key in sent if key.strip()]
        if self._operator and self._operator in digests:
            return Caller(self._operator, is_operator=True)
        for digest in digests:
            if digest in self._users:
                return Caller(digest, is_operator=False)
        if not self._users:
            return Caller(b"", is_operator=False)
        problem = "the API key is wrong" if digests else _NO_KEY
        raise ApiError(401, problem, code="invalid_api_key")

    def require_operator(self, headers: Headers) -> None:
        if not self.identify(headers).is_operator:
            hint = "" if self._operator else ", and the server was started without --operator-key"
            raise ApiError(403, f"this route needs the operator's key{hint}")

    def require_observer(self, headers: Headers) -> None:
        """For statistics, from which a key could read the sizes and times of another's requests."""
        if len({*self._users, self._operator} - {None}) > 1:
            self.require_operator(headers)
        else:
            self.identify(headers)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()

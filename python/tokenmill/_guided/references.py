"""What `$ref` points to within one schema. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT = "https://schema.invalid/"  # a base for relative ids


class References:
    def __init__(self, root: Any) -> None:
        self._bases: dict[int, str] = {}  # by an object's id()
        self._named = {_ROOT: root}
        is_draft_4 = "draft-04" in str(root.get("$schema"))
        waiting = [(root, _ROOT)]
        while waiting:
            node, base = waiting.pop()
            if isinstance(node, dict):
                if isinstance(name := node.get("id" if is_draft_4 else "$id"), str):
                    self._named[_join(base, name).rstrip("#")] = node
                    base = urldefrag(_join(base, name)).url
                if isinstance(anchor := node.get("$anchor"), str):
                    self._named[f"{base}#{anchor}"] = node
                self._bases[id(node)] = base
                waiting += [(child, base) for child in node.values()]
            elif isinstance(node, list):
                waiting += [(child, base) for child in node]

    def target(self, node: dict[str, Any]) -> Any:
        address = _join(self._bases[id(node)], node["$ref"])
        document, fragment = urldefrag(address)
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[address]
            found = self._named[document]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
            return found
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{node['$ref'][:200]!r} is not in the schema") from None


def _join(base: str, reference: str) -> str:
    # urljoin would drop a base such as a URN.
    return base + reference if reference.startswith("#") else urljoin(base, reference)

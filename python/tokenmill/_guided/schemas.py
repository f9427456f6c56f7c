"""A JSON schema, rewritten in the keywords that llguidance enforces.

The result allows no value that the schema forbids. Its references all lead into its own `$defs`.
"""

import re
from typing import Any

from tokenmill._guided import formats, lookaround, numbers, one_of, regex_tree
from tokenmill._guided.references import References
from tokenmill._guided.subschemas import Schema, applying

_AS_THEY_ARE = {"type", "required", "minLength", "maxLength", "minItems", "maxItems"}
_AS_THEY_ARE |= {"minProperties", "maxProperties"}
_SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_UNSUPPORTED = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_UNSUPPORTED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
_KINDS: list[tuple[type, str, tuple[str, ...]]] = [
    (str, "text", ("$ref", "pattern", "format")),
    (dict, "an object", ("properties", "patternProperties")),
    (list, "a list", ("allOf", "anyOf", "oneOf", "prefixItems", "enum")),
]


class KeywordError(ValueError):
    def __init__(self, keyword: str, reason: object) -> None:
        super().__init__(f"the schema's {keyword} cannot be enforced: {reason}")


def rewrite(schema: Schema, *, keeps_unique: bool) -> Schema:
    """`keeps_unique` says that the caller enforces `uniqueItems`, which then stays in the result.

    Under llguidance's option `lenient`, what cannot be enforced is left out rather than refused.
    """
    if not isinstance(options := schema.get("x-guidance", {}), dict):
        raise ValueError("the schema's x-guidance must be an object")
    rewriter = _Rewriter(schema, bool(options.get("lenient")), keeps_unique)
    rewritten = rewriter.run()
    if rewriter.has_key_patterns:  # A key could get past its pattern by spelling "a" as \u0061.
        options = {"json_allowed_escapes": 'nrbtf\\"'} | options
    return {"x-guidance": options, **rewritten}


class _Rewriter:
    def __init__(self, root: Schema, lenient: bool, keeps_unique: bool) -> None:
        self._root = root
        self._lenient = lenient
        self._keeps_unique = keeps_unique
        self._references = References(root)
        self._names: dict[int, str] = {}  # in the new $defs, by a target's id()
        self._targets: list[tuple[str, Any]] = []
        self._choices: list[Schema] = []  # those with oneOf
        self.has_key_patterns = False

    def run(self) -> Schema:
        result: Schema = self._schema(self._root)
        definitions = {name: self._schema(target) for name, target in self._targets}  # It grows.
        for choice in self._choices:
            one_of.simplify(choice, definitions)
        everything = applying([result], definitions, deep=True)
        combined = applying(filter(_combines, everything), definitions, deep=True)
        numbers.check_combined(node["multipleOf"] for node in combined if "multipleOf" in node)
        shared = set(map(id, combined))
        for node in everything:
            if id(node) not in shared and _lists_its_keys(node):
                node["additionalProperties"] = False
        return result | {"$defs": definitions}

    def _schema(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._schema(one) for one in node]
        if not isinstance(node, dict):
            return node
        for kind, words, keywords in _KINDS:
            for keyword in keywords:
                if keyword in node and not isinstance(node[keyword], kind):
                    raise KeywordError(keyword, f"it must be {words}")
        result: Schema = {}
        also = []  # what cannot be put beside the result's keywords
        for keyword in sorted(node, key=lambda one: one == "propertyNames"):  # It needs the others.
            try:
                if keyword == "propertyNames":
                    self._limit_keys(result, node[keyword])
                elif (new := self._keyword(keyword, node)).keys() & result.keys():
                    also.append(new)
                else:
                    result |= new
            except KeywordError:
                raise
            except ValueError as error:
                if not self._lenient or keyword == "$ref":
                    raise KeywordError(keyword, error) from None
        if also:
            result["allOf"] = [*result.get("allOf", ()), *also]
        if "patternProperties" in result:
            patterns = result["patternProperties"]
            result["patternProperties"] = {_without_nul(key): patterns[key] for key in patterns}
        if "oneOf" in result:
            self._choices.append(result)
        self.has_key_patterns |= "patternProperties" in result
        return result

    def _keyword(self, keyword: str, node: Schema) -> Schema:
        value = node[keyword]
        match keyword:
            case "$ref":
                return {keyword: f"#/$defs/{self._name_of(node)}"}
            case "properties":
                return {keyword: {name: self._schema(one) for name, one in value.items()}}
            case "patternProperties":
                return {
                    keyword: {_key_pattern(key): self._schema(one) for key, one in value.items()}
                }
            case "pattern" if lookaround.looks_around(value):
                plain = lookaround.conditions(value, whole=False)
                return {"allOf": [{"pattern": _without_nul(f"^(?:{one})$")} for one in plain]}
            case "pattern":
                return {keyword: _without_nul(value)}
            case "format":
                own = formats.keywords_for(value)
                return own | self._keyword("pattern", own) if "pattern" in own else own
            case "const" | "enum":
                numbers.check_constant(value)
                return {keyword: value}
            case "multipleOf":
                return numbers.multiples(node)
            case "uniqueItems" if value:
                if not self._keeps_unique:
                    raise ValueError("only a schema of the whole reply can have it")
                return {keyword: True}
            case "not" if value is True or value == {}:
                return {"allOf": [False]}
        if keyword in numbers.BOUNDS:
            return numbers.bound(keyword, value)
        if keyword in _UNSUPPORTED:
            raise ValueError("that keyword is not supported")
        if keyword in _SUBSCHEMAS or keyword in _APPLICATORS:
            return {keyword: self._schema(value)}
        return {keyword: value} if keyword in _AS_THEY_ARE else {}  # The rest are annotations.

    def _name_of(self, node: Schema) -> str:
        target = self._references.target(node)
        if id(target) not in self._names:
            label = re.sub(r"[^A-Za-z0-9]", "", node["$ref"].rpartition("/")[2])[:40]
            self._names[id(target)] = name = f"{label}-{len(self._names)}"
            self._targets.append((name, target))
        return self._names[id(target)]

    def _limit_keys(self, result: Schema, names: Any) -> None:
        """Turns `propertyNames` into `patternProperties`."""
        if not (wanted := self._name_patterns(names)):
            return
        for pattern in wanted:
            regex_tree.parse(pattern)  # Refuses what `re` cannot read.
        for name in result.get("properties", ()):
            if not all(re.search(pattern, name) for pattern in wanted):
                result["properties"][name] = False
        own = result.get("patternProperties", {})
        patterns = {lookaround.one_pattern([*wanted, key], []): one for key, one in own.items()}
        if (others := result.get("additionalProperties", True)) is not False:
            # A named property is no additional one, though it would match their pattern.
            named = [_literals(list(result["properties"]))] if result.get("properties") else []
            patterns[lookaround.one_pattern(wanted, [*own, *named])] = others
        result["patternProperties"] = {f"^(?:{key})$": one for key, one in patterns.items()}
        result["additionalProperties"] = False

    def _name_patterns(self, names: Any) -> list[str]:
        if not isinstance(names, dict):
            return [] if names is True else [r"[^\s\S]"]
        patterns = []
        for keyword, value in names.items():
            if keyword == "$ref" and isinstance(value, str):
                patterns += self._name_patterns(self._references.target(names))
            elif keyword == "const" or (keyword == "enum" and isinstance(value, list)):
                # pydantic lists an IntEnum's keys as numbers.
                patterns.append(_literals(value if keyword == "enum" else [value]))
            elif keyword in ("minLength", "maxLength") and type(value) is int:
                count = f"{value}," if keyword == "minLength" else f"0,{value}"
                patterns.append(rf"^[\s\S]{{{count}}}$")
            elif keyword in ("pattern", "format") and isinstance(value, str):
                own = {keyword: value} if keyword == "pattern" else formats.keywords_for(value)
                if "format" in own:
                    raise ValueError(f"it cannot have the format {value[:40]!r}")
                patterns += own.values()
            elif keyword != "type" and self._keyword(keyword, names):
                raise ValueError(f"it cannot have this {keyword}")
        return patterns


def _combines(node: Schema) -> bool:
    """Whether a value, or a member of it, is held against two schemas here."""
    if "oneOf" in node or len(node.get("allOf", ())) > 1:
        return True
    joining = node.keys() & {*_APPLICATORS, "patternProperties", "const", "enum"}
    return bool(joining) and len(node.keys() - {"type"}) > 1


def _lists_its_keys(node: Schema) -> bool:
    """Such an object gets no others, which a model would invent until its tokens run out."""
    names, required = node.get("properties"), node.get("required", [])
    if not names or node.keys() & {"additionalProperties", "minProperties"}:
        return False
    return isinstance(required, list) and all(str(name) in names for name in required)


def _without_nul(pattern: str) -> str:
    """llguidance lets a set that has every control character match quotes and backslashes too."""

    def narrow(found: re.Match[str]) -> str:
        if found[0].startswith("\\"):
            return found[0]
        return r"[^\x00" + (found[1] and "\\" + found[1])

    return re.sub(r"\\.|\[\^([\]-]?)", narrow, pattern)


def _key_pattern(pattern: str) -> str:
    if not lookaround.looks_around(pattern):
        return pattern
    return f"^(?:{lookaround.one_pattern([pattern], [])})$"


def _literals(values: list[Any]) -> str:
    return f"^(?:{'|'.join(re.escape(str(value)) for value in values)})$"

"""Varied JSON schemas whose instances are all short, so that even random weights finish them."""

_SHORT = {"type": "string", "maxLength": 6}
_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    closed(name=_SHORT, age={"type": "integer", "minimum": 18, "exclusiveMaximum": 120}),
    closed(kind={"enum": ["é", "<b>", 'a"b', None, 3]}, done={"type": "boolean"}),
    closed(inner=closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"})),
    closed(day={"type": "string", "format": "date"}, note=_SHORT) | {"required": ["day"]},
    {"type": "array", "items": _DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"const": "龜"}, _SHORT], "items": False, "minItems": 2},
    {"anyOf": [closed(a=_DIGIT), closed(b={"type": "null"}), _SHORT]},
    {"oneOf": [closed(tag={"const": "x"}, x=_DIGIT), closed(tag={"const": "y"}, y=_SHORT)]},
    {"$defs": {"p": closed(x=_DIGIT)}} | closed(a={"$ref": "#/$defs/p"}, b={"$ref": "#/$defs/p"}),
    {"allOf": [{"type": "integer", "multipleOf": 7}, {"minimum": -70, "maximum": 700}]},
]

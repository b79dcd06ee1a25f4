"""The keys of a pydantic model, each with its default and the values that it takes."""

import json

from slotrain import pserver

_BOUNDS = {
    "minimum": ">=",
    "exclusiveMinimum": ">",
    "maximum": "<=",
    "exclusiveMaximum": "<",
    "minLength": "length >=",
    "minItems": "length >=",
    "maxLength": "length <=",
    "maxItems": "length <=",
}


def keys_of(prefix, model):
    schema = model.model_json_schema()
    return _keys(prefix, schema, schema.get("$defs", {}))


def _keys(prefix, section, definitions):
    for name, field in section["properties"].items():
        below = []
        facts = list(_values(prefix + name, field, definitions, below))
        if name in section.get("required", ()):
            facts.insert(0, "required")
        elif "default" in field:
            # A section's own keys have its defaults.
            default = {} if isinstance(field["default"], dict) else field["default"]
            facts.insert(0, f"default {json.dumps(default)}")
        yield prefix + name, list(dict.fromkeys(facts))
        yield from below


def _values(key, field, definitions, below):
    """What a key takes. The keys inside it are added to `below`."""
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        # A public class has entries of its own.
        field = (
            {"type": name}
            if key.startswith("slotrain.") and name in pserver.__all__
            else definitions[name]
        )
    for choice in field.get("anyOf", ()):
        yield from _values(key, choice, definitions, below)
    if "enum" in field or "const" in field:
        yield from map(json.dumps, field.get("enum") or [field["const"]])
    elif field.get("type") == "array":
        yield from (f"list of {fact}" for fact in _values(key, field["items"], definitions, below))
    elif "pattern" in field:
        yield f"string like {field['pattern']}"
    elif "type" in field:
        yield field["type"]
    yield from (f"{sign} {field[bound]}" for bound, sign in _BOUNDS.items() if bound in field)
    if "properties" in field:
        below += _keys(f"{key}.", field, definitions)
    elif isinstance(each := field.get("additionalProperties"), dict):
        list(_values(f"{key}.*", each, definitions, below))

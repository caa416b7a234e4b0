"""Reads a request's JSON schemas, within limits that bound the time to compile or to render them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optimum_tpu.errors import InvalidInputError

Json = dict[str, Any]
GrammarSource = Mapping[str, Any] | str  # a JSON schema, or a regular expression
NO_ARGUMENTS: Json = {"type": "object", "properties": {}, "additionalProperties": False}  # of a tool that declares none
MAX_SCHEMA_CHARACTERS = 100_000
MAX_SCHEMA_DEPTH = 64
_MAX_UNION_DEPTH = 2  # a `$ref` can lead back to its own union
_MAX_BRANCHES = 32
_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# Any other format is only a note for the reader, as JSON Schema has it.
_CHECKED_FORMATS = set("date-time time date duration email hostname ipv4 ipv6 uuid uri".split())
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", type(None): "null"}


def check_depth(sources: Sequence[GrammarSource]) -> None:
    containers = _containers(sources)
    for _ in range(MAX_SCHEMA_DEPTH):
        containers = [child for parent in containers for child in _containers(parent)]
        if not containers:
            return
    raise InvalidInputError(f"a schema can nest objects and arrays at most {MAX_SCHEMA_DEPTH} deep")


def check_size(sources: Sequence[GrammarSource]) -> None:
    """Refuses schemas that nest too deeply, or are too long together to compile."""
    check_depth(sources)
    size = sum(len(json.dumps(source)) for source in sources)
    if size > MAX_SCHEMA_CHARACTERS:
        raise InvalidInputError(f"a request's schemas can have at most {MAX_SCHEMA_CHARACTERS} characters, not {size}")


def _containers(parent: Any) -> list[Any]:
    """Returns the objects and arrays that lie directly in an object or an array."""
    children = parent.values() if isinstance(parent, dict) else parent
    return [child for child in children if isinstance(child, dict | list)]


def closed(schema: Json) -> Json:
    """Returns the schema with only the declared keys allowed, in each object that says nothing of others."""

    def close(node: Json) -> Json:
        properties = node.get("properties")
        required = node.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            return node
        declares_all = all(isinstance(key, str) and key in properties for key in required)
        return {"additionalProperties": False, **node} if declares_all else node

    def is_composed(node: Json) -> bool:
        """Tells whether the object's keys are declared in several places, of which each must allow the others'."""
        branches = node.get("allOf")
        has_others = not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}.isdisjoint(node)
        return ("properties" in node and has_others) or (isinstance(branches, list) and len(branches) > 1)

    check_depth([schema])
    return schema if any(map(is_composed, _subschemas(schema))) else _rewritten(schema, close)


def bare_bones(schema: Json) -> Json:
    """Returns what is `enforceable` of the schema, without the descriptions, which make up most of a tool's."""
    prose = ("description", "title", "examples", "default", "deprecated", "$comment")
    return enforceable(_rewritten(schema, lambda node: {key: value for key, value in node.items() if key not in prose}))


def enforceable(schema: Json) -> Json:
    """Returns the schema without the keywords that rule nothing out, which a grammar's compiler might refuse."""

    def strip(node: Json) -> Json:
        kept = dict(node)
        if isinstance(node.get("format"), str) and node["format"] not in _CHECKED_FORMATS:
            del kept["format"]
            if node["format"].startswith("uuid"):  # pydantic's names for its versions
                kept["format"] = "uuid"
        if node.get("propertyNames") in ({"type": "string"}, {}, True):
            del kept["propertyNames"]
        return kept

    return _rewritten(schema, strip)


def resolved(schema: Any, root: Json) -> Json:
    """Returns the schema that a `$ref` into `root` stands for, with its siblings. One that leads nowhere stays."""
    for _ in range(MAX_SCHEMA_DEPTH):
        reference = schema.get("$ref") if isinstance(schema, dict) else None
        target = _target(reference, root) if isinstance(reference, str) else None
        if target is None:
            break
        schema = target | {key: value for key, value in schema.items() if key != "$ref"}
    return schema if isinstance(schema, dict) else {}


def standalone(schema: Any, root: Json) -> Json:
    """Returns a part of `root` as a schema of its own, with the definitions that it refers to."""
    references: list[str] = []

    def repoint(node: Json) -> Json:
        reference = node.get("$ref")
        kept = {key: value for key, value in node.items() if key not in ("$defs", "definitions", "$id", "$schema")}
        if not isinstance(reference, str) or _target(reference, root) is None:
            return kept
        if reference not in references:
            references.append(reference)
        return kept | {"$ref": f"#/$defs/{references.index(reference)}"}

    own = _rewritten(schema, repoint) if isinstance(schema, dict) else {}
    # The list grows while it is read, with what the definitions refer to.
    definitions = {str(i): _rewritten(_target(reference, root), repoint) for i, reference in enumerate(references)}
    return own | {"$defs": definitions} if definitions else own


def _target(reference: str, root: Json) -> Json | None:
    """Returns the schema in `root` that a `$ref` points to, if there is one."""
    start, *keys = reference.split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def types_of(schema: Any, root: Json, depth: int = 0) -> set[str]:
    """Returns the types that a schema names, directly or by its values and branches. An empty set means any."""
    schema = resolved(schema, root)
    declared = schema.get("type")
    types = {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not types and isinstance(values, list):
        types = {_TYPE_NAMES.get(type(value), "object") for value in values}
    if not types and depth < _MAX_UNION_DEPTH:
        for keyword in ("anyOf", "oneOf", "allOf"):
            branches = schema.get(keyword)
            for branch in branches[:_MAX_BRANCHES] if isinstance(branches, list) else ():
                types |= types_of(branch, root, depth + 1)
    return types | {"null"} if types and schema.get("nullable") else types


def _rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to a schema and to each one inside it, but to no value, such as a `const`."""
    if isinstance(schema, list):
        return [_rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
            node[keyword] = {name: _rewritten(child, change) for name, child in value.items()}
        elif keyword in _HOLDS_SCHEMAS:
            node[keyword] = _rewritten(value, change)
    return change(node)


def _subschemas(schema: Json) -> list[Json]:
    found: list[Json] = []

    def note(node: Json) -> Json:
        found.append(node)
        return node

    _rewritten(schema, note)
    return found

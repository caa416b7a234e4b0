"""Describes the public surface of the `optimum_tpu` that is imported, as sets of one-line facts.

Whatever is removed or renamed takes a fact away. Whatever is added only adds facts.
"""

import argparse
import inspect
import io
import json
import os
import re
from contextlib import redirect_stdout
from dataclasses import fields
from importlib import import_module
from unittest import mock

from tests.released.calls import HELLO, SEEDED_REQUESTS
from tests.released.serving import CHECKPOINT, documents_of

_ERRORS = ("OptimumTPUError", "CheckpointError", "UnsupportedError", "InvalidInputError", "DeviceError")
_LOADERS = ("AutoModelForCausalLM", "LlamaForCausalLM", "AutoModelForImageTextToText")
_MODEL_METHODS = "forward generate close to cuda half bfloat16 float eval num_parameters get_memory_footprint".split()
_MODEL_ATTRIBUTES = ("config", "generation_config", "dtype", "device")

_TOOL = {"type": "function", "function": {"name": "wave"}}
_TOOL_CALL = {"messages": HELLO, "tools": [_TOOL], "tool_choice": "required", "max_tokens": 99}
_DETAILS = {"max_new_tokens": 2, "details": True, "top_n_tokens": 2, "do_sample": True}
_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
_CHAT = {"messages": HELLO, "max_tokens": 2, "logprobs": True, "top_logprobs": 2}
_THINKING = {"messages": HELLO, "max_tokens": 4, "reasoning_effort": "high"}
_COMPLETION = {"prompt": "Once", "max_tokens": 2, "logprobs": 2}
# Requests that draw out every field of a reply. Each is a method, a path, a body and perhaps a key.
_REQUESTS = {
    "/generate": (
        "POST",
        "/generate",
        {"inputs": "Once", "parameters": _DETAILS | {"best_of": 2, "decoder_input_details": True}},
    ),
    "/generate_stream": ("POST", "/generate_stream", {"inputs": "Once", "parameters": _DETAILS}),
    "/": ("POST", *SEEDED_REQUESTS["/"]),
    "chat": ("POST", "/v1/chat/completions", _CHAT),
    "chat, streamed": ("POST", "/v1/chat/completions", _CHAT | _USAGE),
    "a tool call": ("POST", "/v1/chat/completions", _TOOL_CALL),
    "a tool call, streamed": ("POST", "/v1/chat/completions", _TOOL_CALL | _USAGE),
    "thinking": ("POST", "/v1/chat/completions", _THINKING),
    "thinking, streamed": ("POST", "/v1/chat/completions", _THINKING | _USAGE),
    "completions": ("POST", "/v1/completions", _COMPLETION | {"echo": True}),
    "completions, streamed": ("POST", "/v1/completions", _COMPLETION | _USAGE),
    "/invocations": ("POST", "/invocations", {"prompt": "Once", "max_tokens": 2}),
    "/vertex": ("POST", *SEEDED_REQUESTS["/vertex"]),
    "$AIP_PREDICT_ROUTE": ("POST", "/aip/predict", SEEDED_REQUESTS["/vertex"][1]),
    "/tokenize": ("POST", "/tokenize", {"inputs": "Once"}),
    "/chat_tokenize": ("POST", "/chat_tokenize", {"messages": HELLO}),
    "/info": ("GET", "/info"),
    "/v1/models": ("GET", "/v1/models"),
    "a wrong parameter of TGI's": ("POST", "/generate", {"inputs": "Once", "parameters": {"top_p": 7}}),
    "a wrong parameter of OpenAI's": ("POST", "/v1/completions", {"prompt": "Once", "top_p": 7}),
    "a wrong key": ("GET", "/info", None, "wrong"),
    "a wrong route": ("GET", "/nowhere"),
    "a wrong method": ("GET", "/generate"),
}
_ROUTES_WITHOUT_JSON = ("/", "/health", "/ping", "/aip/health", "/metrics", "/docs")
# The values of these fields are part of the surface too. Those of /info show defaults, and that variables apply.
_FIELDS_WITH_FIXED_VALUES = re.compile(r"object|role|type|code|error_type|max_\w+|validation_workers|router")


def python_names(model):
    """Returns the facts of the names that can be imported, and of the members of a loaded model."""
    package = import_module("optimum_tpu")
    facts = set()
    for name in _ERRORS:
        for base in getattr(package, name).__mro__[1:-2]:
            facts.add(f"{name} is a {base.__name__}")
    for name in _LOADERS:
        for method in ("from_pretrained", "from_model", "from_config"):
            facts |= _signature(f"{name}.{method}", getattr(getattr(package, name), method))
    facts |= _signature("pipeline", package.pipeline)
    facts |= _signature("batch.run_batch", import_module("optimum_tpu.batch").run_batch)
    for option in fields(import_module("optimum_tpu.options").LoadOptions):
        facts.add(f"loading takes {option.name}={option.default!r}")
    for name in ("optimum.tpu", "optimum.tpu.modeling"):
        loader = import_module(name).AutoModelForCausalLM
        facts |= _signature(f"{name}.AutoModelForCausalLM.from_pretrained", loader.from_pretrained)
    for name in ("optimum_tpu", "optimum.tpu"):
        facts.add(f"{name}.__version__ is a {type(import_module(name).__version__).__name__}")
    for name in _MODEL_METHODS:
        facts |= _signature(f"model.{name}", getattr(model, name))
    for name in _MODEL_ATTRIBUTES:
        facts.add(f"model.{name} is a {type(getattr(model, name)).__name__}")
    return facts


def _signature(name, function):
    facts = set()
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            facts.add(f"{name} takes further arguments")
        elif parameter.kind is parameter.VAR_KEYWORD:
            facts.add(f"{name} takes further keywords")
        elif parameter.default is parameter.empty:
            required.append(parameter.name)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            facts.add(f"{name} takes {parameter.name}={parameter.default!r}")
        else:
            facts.add(f"{name} takes {parameter.name}={parameter.default!r} at position {position}")
    return facts | {f"{name} needs ({', '.join(required)})"}


def flags():
    """Returns the facts of each command's flags."""
    from optimum_tpu.cli import build_parser

    with mock.patch.dict(os.environ, clear=True):  # variables would change the defaults
        parser = build_parser()
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    facts = {f"optimum-tpu {flag}" for action in parser._actions for flag in action.option_strings}
    for command, subparser in commands.choices.items():
        required = [action.option_strings[0] for action in subparser._actions if action.required]
        facts.add(f"{command} needs ({', '.join(sorted(required))})")
        for action in subparser._actions:
            for flag in action.option_strings:
                facts |= _flag(f"{command} {flag}", action)
    return facts


def _flag(name, action):
    facts = {name}
    if action.help == argparse.SUPPRESS:  # TGI's flags, of which the manual gives only the names
        return facts
    if action.nargs == 0:
        return facts | {f"{name} takes no value"}
    if action.nargs in ("+", "*"):
        facts.add(f"{name} takes several values")
    if isinstance(action, argparse._AppendAction):
        facts.add(f"{name} may be repeated")
    if action.default is not None:
        facts.add(f"{name} defaults to {json.dumps(action.default)}")
    return facts | {f"{name} {choice}" for choice in action.choices or ()}


def routes(server):
    """Returns the routes in the server's schema, and the fields that their bodies may have."""
    schema = server.call("GET", "/openapi.json").json()
    facts = set()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            facts.add(route)
            if "requestBody" in operation:
                body = operation["requestBody"]["content"]["application/json"]["schema"]
                facts |= {f"{route} takes {field}" for field in _schema_fields(body, schema["components"]["schemas"])}
    return facts


def _schema_fields(schema, definitions):
    """Yields the dotted name of each field, at any depth."""
    if "$ref" in schema:
        yield from _schema_fields(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _schema_fields(alternative, definitions)
    if "items" in schema:
        yield from _schema_fields(schema["items"], definitions)
    for name, field in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{inner}" for inner in _schema_fields(field, definitions))


def replies(server):
    """Returns the status, the headers and the fields of the reply to each kind of request."""
    facts = {f"GET {path}: status {server.call('GET', path).status_code}" for path in _ROUTES_WITHOUT_JSON}
    for name, request in _REQUESTS.items():
        response = server.call(*request)
        facts.add(f"{name}: status {response.status_code}")
        facts |= {f"{name}: header {header}" for header in response.headers if header.startswith("x-")}
        for document in documents_of(response):
            facts |= {f"{name}: {field}" for field in _fields(document)}
    return facts


def _fields(value, path=""):
    """Yields the path of each field in a JSON document, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):  # whose keys are tokens
        for name, item in value.items():
            yield f"{path}.{name}"
            if item is not None and _FIELDS_WITH_FIXED_VALUES.fullmatch(name):
                yield f"{path}.{name} = {json.dumps(item)}"
            yield from _fields(item, f"{path}.{name}")


def metrics(server):
    """Returns the type of each metric, and the labels of its series."""
    server.call(*_REQUESTS["completions"])
    server.call(*_REQUESTS["a wrong parameter of TGI's"])
    text = server.call("GET", "/metrics").text
    facts = {f"{name} is a {kind}" for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.MULTILINE)}
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.MULTILINE):
        facts.add(name)
        facts |= {f"{name} has {label}" for label in re.findall(r'(?:method=".*?"|err(?==))', labels)}
    return facts


def batch_fields(model, tokenizer):
    """Returns the fields of each kind of line in a job's output. The calls name every keyword of `run_batch`."""
    from optimum_tpu.batch import run_batch

    reading = {"column": "question", "format": "json", "encoding": "utf-8", "chat": True, "shard": (0, 1)}
    sampling = {"max_new_tokens": 2, "temperature": 1.0, "top_k": 5, "top_p": 0.9, "seed": 1, "stop": ["."]}
    jobs = {
        "generation": ({"question": "Once"}, reading | sampling),
        "scoring": ({"prompt": "Once", "completion": " more"}, {"score": True}),
        "a bad row": ({"prompt": "Once", "top_k": "many"}, {}),
    }
    facts = set()
    for name, (row, keywords) in jobs.items():
        (result,) = run_batch(model, [row], tokenizer=tokenizer, **keywords)
        facts |= {f"{name}: {field}" for field in result}
    return facts


def plan_keys():
    """Returns the keys of `plan --json`."""
    from optimum_tpu.cli import main

    with redirect_stdout(io.StringIO()) as output:
        main(["plan", "--model-id", str(CHECKPOINT), "--tpu", "v5e-1", "--json", "--skip-compile"])
    return set(json.loads(output.getvalue()))

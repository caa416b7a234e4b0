"""Serve a model over OpenAI's, Anthropic's and text-generation-inference's HTTP APIs."""

import argparse
import ipaddress
import logging
import os
import re
import signal
import sys
from dataclasses import fields

from optimum_tpu.cli.arguments import add_load_arguments, add_template_argument, load_options, positive
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.server import logs
from optimum_tpu.server.settings import Settings, default_http_processes

_LIMITS = [option for option in fields(Settings) if option.metadata]
_SWITCHES = ("trust_remote_code", "json_output", "skip_warmup", "allow_special_tokens")
_NAMED_LIKE_THEIR_VARIABLES = (
    *"model_id revision dtype quantize max_total_tokens max_batch_size lora_adapters speculate".split(),
    *"log_level http_processes".split(),
    *_SWITCHES,
    *(option.name for option in _LIMITS),
)
# The variables that stand in for each flag. The first that is set counts.
_VARIABLES = {
    **{name: [name.upper()] for name in _NAMED_LIKE_THEIR_VARIABLES},
    "cache_dtype": ["KV_CACHE_DTYPE"],
    "draft_model": ["DRAFT_MODEL_ID"],
    "tensor_parallel": ["NUM_SHARD"],
    "max_step_tokens": ["MAX_BATCH_PREFILL_TOKENS"],
    "cache_tokens": ["MAX_BATCH_TOTAL_TOKENS"],
    "max_input_tokens": ["MAX_INPUT_TOKENS", "MAX_INPUT_LENGTH"],
    "chat_template": ["CHAT_TEMPLATE"],
    "port": ["AIP_HTTP_PORT", "PORT"],
}
# TGI's other flags. The first kind only tunes TGI; to ignore one of the second would change what clients get.
_IGNORED = (
    "sharded waiting_served_ratio max_waiting_tokens cuda_graphs cuda_memory_fraction disable_custom_kernels "
    "shard_uds_path master_addr master_port prometheus_port otlp_endpoint otlp_service_name usage_stats env "
    "enable_prefill_logprobs watermark_gamma watermark_delta max_image_fetch_size"
).split()
_REFUSED = (
    "rope_scaling rope_factor tokenizer_config_path weights_cache_override "
    "disable_grammar_support ngrok ngrok_authtoken ngrok_edge"
).split()
_TRUE_WORDS = ("1", "true", "yes", "on")
_FALSE_WORDS = ("", "0", "false", "no", "off")
_LOG_LEVELS = {
    "trace": "DEBUG",
    "debug": "DEBUG",
    "info": "INFO",
    "warn": "WARNING",
    "warning": "WARNING",
    "error": "ERROR",
}
_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_FOLLOWER_EXTRA_SECONDS = 10  # for the first host to close the model, once it has drained
logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_load_arguments(parser)
    add_template_argument(parser)
    parser.add_argument("--huggingface-hub-cache", dest="cache_dir", help=argparse.SUPPRESS)
    group = parser.add_argument_group("server", "These flags, and TGI's above, are variables too: --port is PORT.")
    group.add_argument("--hostname", help=f"the address to listen on (default: {Settings.hostname})")
    group.add_argument("--port", "-p", type=int, default=Settings.port, help="0 takes a free one (default: 3000)")
    group.add_argument("--api-key", metavar="KEY", help="required of clients; API_KEY keeps it off the command line")
    group.add_argument("--cors-allow-origin", action="append", metavar="ORIGIN", help="may be given several times")
    group.add_argument("--json-output", action="store_true", help="write the log as JSON")
    group.add_argument("--log-level", default="info", metavar="LEVEL", help="debug, info (default), warning or error")
    group.add_argument("--skip-warmup", action="store_true", help="compile each shape when a request first needs it")
    group.add_argument(
        "--allow-special-tokens", action="store_true", help="read special tokens in chat messages as tokens, not text"
    )
    group.add_argument(
        "--http-processes",
        type=int,
        default=default_http_processes(),
        metavar="N",
        help="processes that speak HTTP, beside the engine's; with 0 it does so itself (default here: %(default)s)",
    )
    for option in _LIMITS:
        help = option.metadata["help"] + (f" (default: {option.default})" if option.default else "")
        group.add_argument(_flag(option.name), type=positive, default=option.default, metavar="N", help=help)
    parser.add_argument("--max-input-length", dest="max_input_tokens", type=positive, help=argparse.SUPPRESS)
    for name in (*_IGNORED, *_REFUSED):
        parser.add_argument(_flag(name), nargs="?", const="true", help=argparse.SUPPRESS)
    for name, variables in _VARIABLES.items():
        if value := _first_set(variables):
            parser.set_defaults(**{name: value})  # argparse converts a default that is a string


def run(args: argparse.Namespace) -> int:
    settings = configure(args)
    options = load_options(args)
    from optimum_tpu.loading.load import is_follower, load_pretrained
    from optimum_tpu.server.launch import serve

    if is_follower(options):
        # Every host gets the signal, and the first needs this one for as long as it drains.
        seconds_left = settings.graceful_termination_timeout + _FOLLOWER_EXTRA_SECONDS
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(seconds_left))
        load_pretrained(args.model_id, options)  # does not return
    return serve(args.model_id, options, settings)


def configure(args: argparse.Namespace) -> Settings:
    """Returns the server's settings, and starts the log. It also settles in `args` what argparse cannot."""
    for name in _SWITCHES:
        setattr(args, name, _is_true(name.upper(), str(getattr(args, name))))
    if _is_true("QUANTIZATION", os.environ.get("QUANTIZATION", "")):
        args.quantize = args.quantize or "int8"
    log_level = _log_level(args.log_level)
    logs.configure(log_level, args.json_output)
    _check_other_flags(args)
    if args.http_processes < 0 or (args.http_processes and sys.platform != "linux"):
        raise InvalidInputError("--http-processes (HTTP_PROCESSES) must be 0, or on Linux 0 or more")
    return Settings(
        hostname=args.hostname or _address_variable() or Settings.hostname,
        port=args.port,
        api_key=_api_key(os.environ.get("API_KEY") if args.api_key is None else args.api_key),
        cors_allow_origin=_origins(args.cors_allow_origin or [os.environ.get("CORS_ALLOW_ORIGIN", "")]),
        log_level=log_level,
        json_output=args.json_output,
        skip_warmup=args.skip_warmup,
        chat_template=args.chat_template,
        allow_special_tokens=args.allow_special_tokens,
        http_processes=args.http_processes,
        predict_route=os.environ.get("AIP_PREDICT_ROUTE"),
        health_route=os.environ.get("AIP_HEALTH_ROUTE"),
        **{option.name: getattr(args, option.name) for option in _LIMITS},
    )


def _first_set(variables: list[str]) -> str | None:
    """Returns the value of the first of the environment variables that is not empty."""
    return next((os.environ[variable] for variable in variables if os.environ.get(variable)), None)


def _log_level(given: str) -> str:
    """Returns Python's name for a level. TGI's variable may go on to name the levels of its Rust modules."""
    name, _, _ = given.lower().partition(",")
    if name not in _LOG_LEVELS:
        raise InvalidInputError(f"--log-level (LOG_LEVEL) must be debug, info, warning or error, not {given}")
    return _LOG_LEVELS[name]


def _api_key(given: str | None) -> str | None:
    """Returns the key without the white space around it, which no header can carry."""
    if given is None:
        return None
    key = given.strip()
    if not key:
        raise InvalidInputError("--api-key (API_KEY) is empty: give it a key, or unset it to let everybody in")
    if not key.isprintable():
        raise InvalidInputError("--api-key (API_KEY) has a line break or a control character, which no client can send")
    return key


def _origins(lists: list[str]) -> tuple[str, ...]:
    """Returns the origins in texts that each list some, between commas or spaces."""
    return tuple(_origin(origin) for text in lists for origin in text.replace(",", " ").split())


def _origin(given: str) -> str:
    """Returns an origin as a browser spells it, or refuses one that no browser would ever send."""
    if given in ("*", "null"):
        return given
    origin = given.lower().removesuffix("/")
    if not (match := _ORIGIN.fullmatch(origin)):
        raise InvalidInputError(
            f"--cors-allow-origin (CORS_ALLOW_ORIGIN) must look like https://example.com:8080, or be *, not {given}"
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(match["scheme"], ""))


def _check_other_flags(args: argparse.Namespace) -> None:
    """Refuses, or warns of, each of TGI's flags that is set and has no effect here."""
    for name in (*_REFUSED, *_IGNORED):
        variable = "" if name == "env" else os.environ.get(name.upper(), "")  # ENV is the shell's
        value = getattr(args, name) or variable
        label = f"{_flag(name)} ({name.upper()})"
        if name in _REFUSED and value.lower() not in _FALSE_WORDS:
            raise UnsupportedError(f"{label} is not supported, and ignoring it would change the results: remove it")
        if name in _IGNORED and value:
            logger.warning("%s only tunes text-generation-inference, and is ignored", label)


def _address_variable() -> str | None:
    """Returns HOSTNAME if it is an IP address. Containers set it to their own name, which is none to bind."""
    try:
        return str(ipaddress.ip_address(os.environ.get("HOSTNAME", "")))
    except ValueError:
        return None


def _is_true(variable: str, value: str) -> bool:
    if value.lower() not in (*_TRUE_WORDS, *_FALSE_WORDS):
        raise InvalidInputError(f"{variable} must be true or false, not {value!r}")
    return value.lower() in _TRUE_WORDS


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

"""`optimum-tpu serve` takes text-generation-inference's flags and variables."""

import json
import logging
import os
import subprocess
import sys

import pytest

from optimum_tpu.cli import build_parser, serve
from optimum_tpu.cli.arguments import load_options
from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.server import logs
from optimum_tpu.server.settings import Settings, default_http_processes

GIVEN = {
    "model-id": "a/b",
    "revision": "v1",
    "dtype": "bfloat16",
    "quantize": "int8",
    "kv-cache-dtype": "fp8_e5m2",
    "num-shard": "2",
    "hostname": "::1",
    "port": "80",
    "api-key": "sesame",
    "cors-allow-origin": "https://a.example,https://b.example",
    "max-concurrent-requests": "3",
    "max-best-of": "4",
    "max-stop-sequences": "5",
    "max-top-n-tokens": "6",
    "max-client-batch-size": "7",
    "payload-limit": "8",
    "max-input-length": "9",
    "max-total-tokens": "10",
    "max-batch-prefill-tokens": "11",
    "max-batch-total-tokens": "12",
    "max-batch-size": "13",
    "speculate": "3",
    "draft-model-id": "a/small",
    "graceful-termination-timeout": "14",
    "http-processes": "15",
    "client-timeout": "16",
}


@pytest.fixture
def read(monkeypatch):
    """The model, its options and the settings that flags and variables come to."""
    monkeypatch.setattr(logs, "configure", lambda level, as_json: None)

    def read(*flags, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            args = build_parser().parse_args(["serve", *flags])
            settings = serve.configure(args)
        return args.model_id, load_options(args), settings

    return read


def test_each_flag_counts_and_is_also_a_variable(read):
    default = read()
    assert default[2] == Settings(http_processes=default_http_processes()) and default[2].hostname == "127.0.0.1"
    for flag, value in GIVEN.items():
        assert default != read(f"--{flag}", value) == read(**{flag.upper().replace("-", "_"): value}), flag
    for switch in ("trust-remote-code", "skip-warmup"):
        variable = switch.upper().replace("-", "_")
        assert read(f"--{switch}") == read(**{variable: "true"}) != read(**{variable: "false"}) == default


def test_a_flag_beats_vertexs_variable_which_beats_the_images(read):
    assert read(PORT="80", AIP_HTTP_PORT="8080")[2].port == 8080
    assert read("-p", "1", PORT="80", AIP_HTTP_PORT="8080")[2].port == 1
    settings = read(AIP_PREDICT_ROUTE="/p", AIP_HEALTH_ROUTE="/h")[2]
    assert (settings.predict_route, settings.health_route) == ("/p", "/h")


def test_the_variables_that_containers_set_are_understood(read):
    assert read(HOSTNAME="tgi-5d4f", PORT="", ENV="/etc/profile", LOG_LEVEL="info,router=debug") == read()
    assert read(QUANTIZATION="1")[1].quantize == "int8"
    assert read(QUANTIZE="eetq")[1].rounding == "int8"


def test_a_key_loses_the_white_space_that_a_file_gave_it(read):
    assert read(API_KEY="sesame\n")[2].api_key == read("--api-key", " sesame\r\n")[2].api_key == "sesame"


def test_an_origin_is_spelled_as_a_browser_sends_it(read):
    origins = read(CORS_ALLOW_ORIGIN="https://D.example/ HTTP://a.example:80,https://a.example:8443 http://[::1]:443 *")
    expected = ("https://d.example", "http://a.example", "https://a.example:8443", "http://[::1]:443", "*")
    assert origins[2].cors_allow_origin == expected


def test_flags_that_only_tune_tgi_get_a_warning(read, caplog):
    with caplog.at_level(logging.WARNING):
        assert read("--cuda-graphs", "0", "--disable-custom-kernels", WAITING_SERVED_RATIO="1.2") == read()
    assert len(caplog.messages) == 3 and "--waiting-served-ratio" in caplog.text


@pytest.mark.parametrize(
    ("flags", "variables", "name"),
    [
        (["--rope-scaling", "dynamic"], {}, "--rope-scaling"),
        ([], {"LORA_ADAPTERS": "a=b,a=c"}, "two adapters named"),
        ([], {"QUANTIZE": "int3"}, "quantize"),
        ([], {"QUANTIZE": "bitsandbytes"}, "bitsandbytes here: int8"),
        (["--quantize", "bitsandbytes-nf4"], {}, "bitsandbytes-nf4 here: int4"),
        ([], {"KV_CACHE_DTYPE": "int8"}, "cache_dtype"),
        ([], {"TRUST_REMOTE_CODE": "perhaps"}, "TRUST_REMOTE_CODE"),
        ([], {"LOG_LEVEL": "loud"}, "LOG_LEVEL"),
        ([], {"API_KEY": ""}, "API_KEY"),
        ([], {"API_KEY": " \n"}, "API_KEY"),
        ([], {"API_KEY": "two\nlines"}, "API_KEY"),
        (["--api-key", ""], {"API_KEY": "sesame"}, "--api-key"),
        (["--cors-allow-origin", "a.example"], {}, "--cors-allow-origin"),
        (["--cors-allow-origin", "https://a.example/app"], {}, "--cors-allow-origin"),
        (["--cors-allow-origin", "https://*.example"], {}, "--cors-allow-origin"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, flags, variables, name):
    with pytest.raises(OptimumTPUError, match=name):
        read(*flags, **variables)


def test_the_parser_needs_no_framework_and_the_help_shows_no_key():
    absent = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'pydantic', 'uvicorn', 'torch', 'jax']))"
    code = f"{absent}; import optimum_tpu.tools.bench.http; from optimum_tpu.cli import main; main(['serve', '--help'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=os.environ | {"API_KEY": "sesame"})
    assert done.returncode == 0 and b"--api-key" in done.stdout and b"sesame" not in done.stdout


def test_a_json_log_has_one_object_a_line():
    code = (
        "from optimum_tpu.server.logs import *; configure('INFO', True); logging.getLogger('optimum_tpu').info('a\\nb')"
    )
    entry = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True).stderr)
    assert (entry["level"], entry["message"]) == ("INFO", "a\nb")

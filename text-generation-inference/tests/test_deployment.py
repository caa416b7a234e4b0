"""What can be checked of the deployment files without a container runtime or a cloud."""

import os
import re
import subprocess
from pathlib import Path

import yaml

from optimum_tpu.cli import build_parser
from tests.server.harness import Client

FOLDER = Path(__file__).parent.parent


def test_the_entrypoint_becomes_the_server_and_passes_its_arguments_on(tmp_path):
    stand_in = tmp_path / "optimum-tpu"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" $$ "$@"\n')
    stand_in.chmod(0o755)
    command = [FOLDER / "entrypoint.sh", "--model-id", "a folder"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={"PATH": str(tmp_path)}) as process:
        pid, *arguments = process.stdout.read().splitlines()
    args = build_parser().parse_args(arguments)
    assert (int(pid), args.hostname, args.model_id) == (process.pid, "0.0.0.0", "a folder")


def test_the_vertex_script_names_the_endpoint_even_if_deploying_fails(tmp_path):
    stand_in = tmp_path / "gcloud"
    stand_in.write_text('#!/bin/sh\ncase $3 in list) echo "id-of-$2" ;; deploy-model) echo "$@"; exit 1 ;; esac\n')
    stand_in.chmod(0o755)
    command = [FOLDER / "deploy-vertex.sh", "a-region", "an-image", "a/model"]
    result = subprocess.run(command, capture_output=True, text=True, env={"PATH": f"{tmp_path}:{os.defpath}"})
    assert (result.returncode, result.stdout) == (1, "id-of-endpoints\n")
    assert {"id-of-endpoints", "--model=id-of-models", "--region=a-region"} <= set(result.stderr.split())


def test_the_manifest_agrees_with_the_image_and_the_server(server, monkeypatch):
    objects = {x["kind"]: x["spec"] for x in yaml.safe_load_all((FOLDER / "gke.yaml").read_text())}
    pod = objects["Deployment"]["template"]["spec"]
    (container,) = pod["containers"]
    image = dict(re.findall(r"(\w+)=(\S+)", re.search("^ENV .*", (FOLDER / "Dockerfile").read_text(), re.M)[0]))
    given = {variable["name"]: variable["value"] for variable in container["env"] if "value" in variable}
    monkeypatch.setattr(os, "environ", image | given)
    args = build_parser().parse_args(["serve"])
    monkeypatch.undo()

    assert {name: str(getattr(args, name.lower())) for name in given} == given
    assert args.port == container["ports"][0]["containerPort"]
    assert args.graceful_termination_timeout < pod["terminationGracePeriodSeconds"]
    assert args.max_batch_size < args.max_concurrent_requests
    assert Path(image["OPTIMUM_TPU_CACHE"]).is_relative_to(container["volumeMounts"][0]["mountPath"])
    keyless = Client(server.url)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert keyless.get(container[probe]["httpGet"]["path"]).status_code == 200
    _, name, kind = objects["HorizontalPodAutoscaler"]["metrics"][0]["pods"]["metric"]["name"].split("|")
    assert f"# TYPE {name} {kind}" in keyless.get(objects["PodMonitoring"]["endpoints"][0]["path"]).text

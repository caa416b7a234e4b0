"""Records the release's surface, its seeded replies and a job that it began. The records never change.

From the repository's root, with a checkout of the release that is also installed, as `optimum.tpu` has to be:

    PYTHONPATH=CHECKOUT:. python -P -m tests.released.record
"""

import json
import re
import shutil
import string
import subprocess
import tempfile
from contextlib import chdir, closing
from itertools import islice
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import optimum_tpu
from tests.models import CHAT_TEMPLATE, byte_tokenizer
from tests.released import calls, surface
from tests.released.serving import CHECKPOINT, HERE, serving

RELEASE = "1ea2382"
CHECKOUT = Path(optimum_tpu.__file__).parents[1]
ROWS_BEFORE_THE_STOP = 4
THINKING = "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}{# until </think> #}"
WIDTH = 32
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_checkpoint():
    """Writes a random Llama that speaks in small letters. It is stored, since a job's manifest holds its digest."""
    tokenizer = byte_tokenizer(CHAT_TEMPLATE + THINKING)
    tokenizer.save_pretrained(CHECKPOINT)
    compact = json.dumps(json.loads((CHECKPOINT / "tokenizer.json").read_text()))
    (CHECKPOINT / "tokenizer.json").write_text(compact + "\n")
    write_json(CHECKPOINT / "config.json", CONFIG)

    random = np.random.default_rng(0)
    weights = {"model.norm": np.ones(WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}"] = np.ones(WIDTH)
    for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
    embeddings = random.normal(0, 1, (len(tokenizer), WIDTH))
    head = random.normal(0, 1.5 * WIDTH**-0.5, (len(tokenizer), WIDTH))
    # The first channel is the same for every token, so that the head's first column acts as a bias.
    embeddings[:, 0] = 4
    head[:, 0] = -20
    head[[*tokenizer.encode(string.ascii_lowercase), tokenizer.eos_token_id], 0] = 0
    weights |= {"model.embed_tokens": embeddings, "lm_head": head}
    save_file({f"{name}.weight": x.astype(np.float16) for name, x in weights.items()}, CHECKPOINT / "model.safetensors")


def write_job():
    """Runs a job to its end, and then the same job again, which is stopped part-way."""
    from optimum_tpu.batch import run_batch

    shutil.rmtree(HERE / "job", ignore_errors=True)
    (HERE / "job").mkdir()
    with chdir(HERE / "job"):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in calls.ROWS))
        list(run_batch("../checkpoint", "rows.jsonl", "whole.jsonl", **calls.JOB_KEYWORDS))
        Path("whole.jsonl.job").unlink()
        with closing(run_batch("../checkpoint", "rows.jsonl", "begun.jsonl", **calls.JOB_KEYWORDS)) as results:
            list(islice(results, ROWS_BEFORE_THE_STOP))


def documented_variables():
    """Returns the variables that the manual names, by themselves or through a flag of `serve`."""
    manual = " ".join(page.read_text() for page in (CHECKOUT / "docs").rglob("*.mdx"))
    of_flags = {flag.replace("-", "_").upper() for flag in re.findall(r"--([a-z][\w-]+)", manual)}
    return of_flags | set(re.findall(r"\b(?:OPTIMUM_TPU|AIP)_\w+|\bQUANTIZATION\b", manual))


def documented_plan_keys():
    """Returns the keys of `plan --json` from the manual's table, since the release cannot plan without libtpu."""
    page = (CHECKOUT / "docs/source/howto/choose-a-slice.mdx").read_text()
    table = page.partition("## Read the table")[2].partition("##")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def main():
    commit = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True)
    if not commit.startswith(RELEASE):
        raise SystemExit(f"{CHECKOUT} is at {commit[:7]}: put a checkout of {RELEASE} first on PYTHONPATH")
    write_checkpoint()
    write_job()
    model, tokenizer = calls.load("jax")
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), "jax") as server:
        facts = {
            "python": surface.python_names(model),
            "flags": surface.flags(),
            "variables": server.variables_looked_for() & documented_variables(),
            "routes": surface.routes(server),
            "replies": surface.replies(server),
            "metrics": surface.metrics(server),
            "batch": surface.batch_fields(model, tokenizer),
            "plan": documented_plan_keys(),
        }
        replies = {
            "generate": {name: calls.generate(model, tokenizer, name) for name in calls.GENERATE},
            "server": {name: calls.post(server, name) for name in calls.SEEDED_REQUESTS},
            "batch": calls.run_rows(model, tokenizer),
        }
    write_json(HERE / "surface.json", {part: sorted(lines) for part, lines in facts.items()})
    write_json(HERE / "replies.json", replies)


if __name__ == "__main__":
    main()

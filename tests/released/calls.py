"""The calls that were made to the release, and are made again to today's code. They use public names alone."""

import json

import torch

from tests.released.serving import CHECKPOINT, documents_of

SIZES = {"tensor_parallel": 1, "max_total_tokens": 512, "max_batch_size": 4, "max_step_tokens": 8}
# Every other keyword that the release's manual names. An unknown one is an error, so loading proves them known.
OTHER_KEYWORDS = {
    "dtype": "float32",
    "torch_dtype": torch.float32,
    "local_files_only": True,
    "trust_remote_code": False,
    "device_map": "auto",
    "tp_plan": "auto",
    "max_memory": {0: "1GiB"},
    "offload_folder": "unused",
    "offload_state_dict": True,
    "low_cpu_mem_usage": True,
    "use_safetensors": True,
    "weights_only": True,
    "attn_implementation": "sdpa",
    "experts_implementation": "eager",
    "use_kernels": True,
    **dict.fromkeys(("quantize", "cache_tokens", "revision", "subfolder", "cache_dir", "token"), None),
    **dict.fromkeys(("config", "generation_config"), None),
}

GENERATE = {
    "greedy": {"do_sample": False},
    "defaults": {},
    "temperature": {"temperature": 1.7},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.3},
    "typical_p": {"typical_p": 0.4},
    "repetition_penalty": {"repetition_penalty": 1.5},
    "num_return_sequences": {"num_return_sequences": 3},
    "suppress_tokens": {"suppress_tokens": list(range(67, 80)), "sequence_bias": [[[85], 2.0]]},
    "all at once": {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.2, "min_new_tokens": 12},
}

_TGI = {
    "greedy": {},
    "do_sample": {"do_sample": True, "seed": 1},
    "temperature": {"temperature": 1.7, "seed": 1},
    "top_k": {"top_k": 3, "seed": 1},
    "top_p": {"top_p": 0.6, "seed": 1},
    "typical_p": {"typical_p": 0.4, "seed": 1},
    "repetition_penalty": {"do_sample": True, "repetition_penalty": 1.5, "seed": 1},
    "frequency_penalty": {"do_sample": True, "frequency_penalty": 2.0, "seed": 1},
    "the largest seed": {"do_sample": True, "seed": 2**64 - 1},
    "a grammar": {"do_sample": True, "grammar": {"type": "regex", "value": "[a-f]{8}"}, "seed": 1},
}
_OPENAI = {
    "greedy": {},
    "temperature": {"temperature": 1.0, "seed": 1},
    "a high temperature": {"temperature": 1.7, "seed": 1},
    "top_k": {"top_k": 3, "seed": 1},
    "top_p": {"top_p": 0.6, "seed": 1},
    "min_p": {"min_p": 0.3, "seed": 1},
    "n": {"temperature": 1.0, "n": 3, "seed": 1},
    "n, streamed": {"temperature": 1.0, "n": 2, "seed": 2, "stream": True},
    "repetition_penalty": {"temperature": 1.0, "repetition_penalty": 1.5, "seed": 1},
    "frequency_penalty": {"temperature": 1.0, "frequency_penalty": -1.0, "seed": 1},
    "presence_penalty": {"temperature": 1.0, "presence_penalty": -2.0, "seed": 1},
    "logit_bias": {"temperature": 1.0, "logit_bias": {"85": 4}, "seed": 1},
    "a negative seed": {"temperature": 1.0, "seed": -5},
}
HELLO = [{"role": "user", "content": "Hi"}]


def _tgi(**parameters):
    return {"inputs": "Once", "parameters": {"max_new_tokens": 16, "details": True, **parameters}}


def _completion(**fields):
    return {"prompt": "Once", "max_tokens": 16, **fields}


def _chat(**fields):
    return {"messages": HELLO, "max_tokens": 16, **fields}


# Each is a path and a body.
SEEDED_REQUESTS = {
    **{f"/generate, {name}": ("/generate", _tgi(**fields)) for name, fields in _TGI.items()},
    **{f"completions, {name}": ("/v1/completions", _completion(**fields)) for name, fields in _OPENAI.items()},
    **{f"chat, {name}": ("/v1/chat/completions", _chat(**fields)) for name, fields in _OPENAI.items()},
    "completions, two prompts": ("/v1/completions", _completion(prompt=["Once", "Twice"], n=2, top_k=9, seed=1)),
    "completions, the default length": ("/v1/completions", {"prompt": "Once"}),
    "/": ("/", _tgi(do_sample=True, seed=2)),
    "/generate_stream": ("/generate_stream", _tgi(do_sample=True, seed=2)),
    "/invocations": ("/invocations", _chat(temperature=1.0, seed=3)),
    "/vertex": ("/vertex", {"instances": [_tgi(do_sample=True, seed=3), _chat(temperature=1.0, seed=4)]}),
}

ROWS = [
    {"id": "the job's seed", "prompt": "Once"},
    {"id": "the same at another position", "prompt": "Once"},
    {"id": "its own seed", "prompt": "Once", "seed": 11},
    {"id": "greedy", "prompt": "Once", "temperature": 0},
    {"id": "top_k", "prompt": "Twice", "top_k": 3},
    {"id": "a conversation", "messages": HELLO},
    {"id": "the same seed at another position", "prompt": "Once", "seed": 11},
    {"id": "top_p", "prompt": "Twice", "top_p": 0.6, "seed": 12},
    {"id": "min_p and typical_p", "prompt": "Twice", "parameters": {"min_p": 0.1, "typical_p": 0.7}},
    {"id": "penalties", "prompt": "Thrice", "repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
    {"id": "a bias and a stop", "prompt": "Thrice", "logit_bias": {"85": 2}, "stop": ["s"], "seed": 0},
    {"id": "lengths", "prompt": "Thrice", "min_new_tokens": 20, "max_tokens": 24},
    {"id": "greedy by do_sample", "prompt": "Thrice", "do_sample": False},
    {"custom_id": "OpenAI's form", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Once", "seed": 13}},
    {"prompt": "Once"},
]
JOB_KEYWORDS = {"seed": 7, "temperature": 0.9, "max_new_tokens": 16, "dtype": "float32", **SIZES}


def load(runtime):
    """Returns the model and its tokenizer."""
    from optimum_tpu import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, runtime=runtime, **SIZES, **OTHER_KEYWORDS)
    return model, AutoTokenizer.from_pretrained(CHECKPOINT, padding_side="left")


def generate(model, tokenizer, name):
    """Returns the new text of each sequence, with its EOS and padding."""
    from optimum_tpu import set_seed

    inputs = tokenizer(["Once", "Upon a time"], padding=True, return_tensors="pt")
    set_seed(1)
    sequences = model.generate(**inputs, **{"do_sample": True, "max_new_tokens": 16} | GENERATE[name])
    return tokenizer.batch_decode(sequences[:, inputs.input_ids.shape[1] :])


def post(server, name):
    """Returns the text of each choice in the reply, followed by the reason why it ended."""
    response = server.call("POST", *SEEDED_REQUESTS[name])
    assert response.status_code == 200, response.text
    documents = documents_of(response)
    last = documents[-1][0] if isinstance(documents[-1], list) else documents[-1]
    if "predictions" in last:
        return last["predictions"]
    if "generated_text" in last:
        return [f"{last['generated_text']} ({last['details']['finish_reason']})"]
    texts = {}
    for document in documents:
        for choice in document["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            text = choice.get("text") or message.get("content") or ""
            ending = f" ({choice['finish_reason']})" if choice["finish_reason"] else ""
            texts[choice["index"]] = texts.get(choice["index"], "") + text + ending
    return [texts[index] for index in sorted(texts)]


def run_rows(model, tokenizer):
    """Returns the text of each row in a job that is given no seed, and then of one that is given nothing."""
    from optimum_tpu.batch import run_batch

    results = run_batch(model, ROWS, tokenizer=tokenizer, temperature=1.0, max_new_tokens=16)
    in_order = sorted(results, key=lambda result: result["row"])
    with_defaults = run_batch(model, [{"prompt": "Once"}], tokenizer=tokenizer)
    return [result["text"] for result in (*in_order, *with_defaults)]


def read_output(path):
    """Returns the lines of a job's output in the order of its input."""
    results = [json.loads(line) for line in path.read_text().splitlines()]
    return sorted(results, key=lambda result: result["row"])

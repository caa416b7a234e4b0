"""What HTTP costs the engine: the same requests over loopback and in process, by turns."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from queue import SimpleQueue

from optimum_tpu.engine.request import Update
from optimum_tpu.engine.waiting import next_item
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.listening import tune_interpreter
from optimum_tpu.server.settings import Settings, default_http_processes
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench.clients import Load
from optimum_tpu.tools.bench.http import load_server
from optimum_tpu.tools.bench.request_sets import MODEL_CARD_SAMPLING
from optimum_tpu.tools.bench.results import Result

_SEEDS = count(1)  # each run has new prompts, or the prefix cache would flatter it


def measure(loaded: Loaded, tokenizer: Tokenizer) -> Iterator[Result]:
    """Measures a crowd of requests that arrive together, in each way of asking."""
    on_cpu = loaded.runtime.platform == "cpu"
    crowd = Load(64, 64, prompt_words=8, new_tokens=64) if on_cpu else Load(256, 256, prompt_words=128, new_tokens=256)
    ways = {
        "whole replies": ("openai", replace(crowd, streamed=False)),
        "streamed": ("openai", crowd),
        "streamed and sampled": ("openai", replace(crowd, sampling=MODEL_CARD_SAMPLING)),
        "streamed, TGI's protocol": ("tgi", crowd),
    }
    loaded.warm_up()
    tune_interpreter()
    model = TextModel(loaded, tokenizer)
    settings = Settings(
        port=0, log_level="WARNING", max_concurrent_requests=2 * crowd.clients, http_processes=default_http_processes()
    )
    with in_background(settings, model) as url:
        for way, (protocol, load) in ways.items():
            for result in compare_with_engine(model, url, protocol, load):
                yield replace(result, name=f"{result.name}, {way}")


def compare_with_engine(model: TextModel, url: str, protocol: str, load: Load, rounds: int = 3) -> list[Result]:
    """Returns the median round on the model's server. Its throughput has the median round in process as its peer."""
    report_step = model.engine.on_step
    served_rounds = []
    direct_rates = []
    for _ in range(rounds):
        model.engine.on_step = None  # the server's metrics are part of what it costs
        direct_rates.append(_run_directly(model, replace(load, seed=next(_SEEDS))))
        model.engine.on_step = report_step
        served_rounds.append(load_server(url, protocol, replace(load, seed=next(_SEEDS))))

    served_rates = [throughput.value for throughput, *_ in served_rounds]
    throughput, *times = served_rounds[served_rates.index(statistics.median_low(served_rates))]
    return [replace(throughput, peers={"in process": statistics.median_low(direct_rates)}), *times]


def _run_directly(model: TextModel, load: Load) -> float:
    """Returns the engine's tokens a second under the load. No text is made, and only an ending wakes this thread."""
    parameters = GenerationParameters(max_new_tokens=load.new_tokens, use_checkpoint_defaults=False, **load.sampling)
    requests = [model.request(prompt, parameters) for prompt in load.prompts()]
    endings: SimpleQueue[Update] = SimpleQueue()
    tokens = 0

    def listen(update: Update) -> None:
        nonlocal tokens
        tokens += len(update.tokens)
        if update.finish:
            endings.put(update)

    started = time.perf_counter()
    model.engine.submit(requests[: load.clients], listen)
    waiting = iter(requests[load.clients :])
    for _ in requests:
        ending = next_item(endings)
        if ending.error:
            raise ending.error
        if request := next(waiting, None):
            model.engine.submit([request], listen)
    return tokens / (time.perf_counter() - started)

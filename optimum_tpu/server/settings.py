"""How the server listens, and what it lets one request ask for."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from optimum_tpu.errors import InvalidInputError

MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_STOP_CHARACTERS = 256


def default_http_processes() -> int:
    """Returns how many front ends to start: one for every four cores, up to four.

    On fewer than eight cores they would only take turns with the engine.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    return min(4, cores // 4) if cores >= 8 else 0


def _limit(default: int | None, help: str) -> Any:
    """Returns the field of a positive integer that has a flag and a variable of its name."""
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Settings:
    hostname: str = "127.0.0.1"
    port: int = 3000
    api_key: str | None = field(default=None, repr=False)
    cors_allow_origin: tuple[str, ...] = ()
    log_level: str = "INFO"
    json_output: bool = False
    skip_warmup: bool = False
    allow_special_tokens: bool = False
    chat_template: str | None = field(default=None, repr=False)  # its text, in place of the checkpoint's
    http_processes: int = 0  # with none, the engine's own process speaks HTTP
    predict_route: str | None = None  # Vertex AI chooses these two
    health_route: str | None = None

    max_concurrent_requests: int = _limit(128, "requests in progress; more are refused with 429")
    max_input_tokens: int | None = _limit(None, "longest prompt (default: what --max-total-tokens leaves)")
    max_best_of: int = _limit(2, "largest `best_of`")
    max_stop_sequences: int = _limit(32, "stop strings in a request")
    max_top_n_tokens: int = _limit(5, "largest `top_n_tokens`")
    max_client_batch_size: int = _limit(128, "sequences in a request: prompts times `n`")
    payload_limit: int = _limit(2_000_000, "bytes in a request's body")
    validation_workers: int = _limit(4, "threads that tokenize, apply templates and build grammars")
    client_timeout: int = _limit(60, "seconds for a body to arrive, and for a client to read on")
    stall_timeout: int = _limit(120, "seconds after which a step counts as stalled")
    graceful_termination_timeout: int = _limit(90, "seconds that requests get to finish after SIGTERM")

    def check(self, limit: str, what: str, value: int, error: type[Exception] = InvalidInputError) -> None:
        """Refuses a value above the field named `limit`. The message calls it `what`, and names the flag."""
        most = getattr(self, limit)
        if most is not None and value > most:
            flag = "--" + limit.replace("_", "-")
            raise error(f"{what} can be at most {most} ({flag}), not {value}")

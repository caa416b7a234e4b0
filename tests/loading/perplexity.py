"""Measures what each value of `quantize` costs a real model: `python -m tests.loading.perplexity MODEL`."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from optimum_tpu import AutoModelForCausalLM

TEXT = Path(__file__).parents[2] / "LICENSE"
PIECES, PIECE_TOKENS = 12, 128  # short pieces, or the model would recite the licence
OPTIONS = {"dtype": "float32", "tensor_parallel": 1, "max_step_tokens": PIECE_TOKENS, "cache_tokens": 2048}


@dataclass(frozen=True)
class Quality:
    """Of a model's predictions, beside transformers' with the weights as they were saved."""

    perplexity: float
    rise: float  # of the perplexity, as a share of transformers'
    divergence: float  # Kullback-Leibler's, in nats for each token
    agreement: float  # the share of places where the likeliest token is the same


def measure(model_id: str, values: Iterable[str | None], **options) -> Iterator[Quality]:
    tokens = transformers.AutoTokenizer.from_pretrained(model_id).encode(" ".join(TEXT.read_text().split()))
    ids = torch.tensor(tokens[: PIECES * PIECE_TOKENS]).view(PIECES, PIECE_TOKENS)

    @torch.no_grad()
    def predict(model):
        """Returns the perplexity, and the log-probabilities `[places, vocabulary]`."""
        output = model(ids, labels=ids)
        return float(output.loss.exp()), output.logits[:, :-1].log_softmax(-1).flatten(0, 1)

    exact, theirs = predict(transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32))
    for quantize in values:
        model = AutoModelForCausalLM.from_pretrained(model_id, quantize=quantize, **OPTIONS, **options)
        perplexity, ours = predict(model)
        model.close()
        yield Quality(
            perplexity,
            rise=perplexity / exact - 1,
            divergence=float(torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)),
            agreement=float((ours.argmax(1) == theirs.argmax(1)).float().mean()),
        )


if __name__ == "__main__":
    values = (None, "int8", "fp8", "int4")
    for value, x in zip(values, measure(sys.argv[1], values)):
        print(f"| {value} | {x.perplexity:.2f} | {x.rise:z.1%} | {x.divergence:z.3f} | {x.agreement:.1%} |", flush=True)

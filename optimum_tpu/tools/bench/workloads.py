"""The names of the workloads, by what they need. `--help` lists them, so this imports no framework."""

# These two kinds share one loaded model. The first kind are sets of requests that transformers runs too.
COMPARED = ("one", "sampled", "many", "crowd", "traffic", "scores", "ngrams", "beams")
ENGINE = (*COMPARED, "decode", "prefill", "prefix", "turn", "scaling", "long", "capacity", "http", "guards")
# These load the model in several ways, one after the other.
CACHES = ("cache8", "latent")
FORMATS = ("int8", "quantized")

WORKLOADS = (
    *ENGINE,
    *CACHES,
    *FORMATS,
    "adapters",
    "update",
    "speculation",
    "drafts",
    "host",
    "stock-xla",
    "startup",
    "kernel-check",
    "loading",
    "batch",
    "batch-memory",
)

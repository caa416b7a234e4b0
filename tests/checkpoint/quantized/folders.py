"""Opens a quantized checkpoint: as a model, or as its weights alone, which compiles nothing."""

from collections import Counter

import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.ties import tied_names
from optimum_tpu.checkpoint.weights import Weights
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.ops import PRODUCTS, Op
from optimum_tpu.options import LoadOptions
from tests.models import SMALL_LIMITS

LONG = pytest.mark.long


def load(folder, runtime, **options):
    options = SMALL_LIMITS | {"max_step_tokens": 1, "dtype": "float32"} | options
    return AutoModelForCausalLM.from_pretrained(folder, runtime=runtime, **options)


def products_in(model):
    """Counts the layers' products by their kind."""

    def kind(node):
        if node.op is not Op.QUANTIZED_LINEAR:
            return "plain"
        return f"{node.settings.format}, {'experts' if node.settings.experts else 'dense'}"

    return Counter(map(kind, model._loaded.blueprint.parts.layers.find(*PRODUCTS)))


def weights_in(folder):
    module = skeleton.from_config(transformers.AutoConfig.from_pretrained(folder), torch.float32)
    files = TensorFiles(Repository(str(folder), LoadOptions()))
    return Weights(module, files, module.state_dict(), tied_names(module))


def assert_same_weights(folder, plain_folder, stays_quantized=True):
    """Each weight equals transformers', both whole and from its parts."""
    weights = weights_in(folder)
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain_folder).state_dict()
    for name, weight in expected.items():
        torch.testing.assert_close(weights.read(name), weight, atol=0, rtol=0)
    for name, stored in weights.stored.items():
        parts = {part: weights.read(name, part).clone for part in stored.format.part_names}
        matrix = Matrix(stored.format, parts["values"]().shape, parts, stored.transposed)
        torch.testing.assert_close(matrix.expanded(torch.float32), expected[name], atol=0, rtol=0)
    projections = {name for name, weight in expected.items() if "_proj" in name and weight.ndim > 1}
    assert (weights.stored.keys() == projections) == stays_quantized

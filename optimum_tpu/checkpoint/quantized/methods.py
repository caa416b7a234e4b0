"""Chooses the reader for a checkpoint, by the method that its config names."""

from optimum_tpu.checkpoint.quantized.mxfp4 import Mxfp4
from optimum_tpu.checkpoint.quantized.scheme import Scheme

_SCHEMES: dict[str, type[Scheme]] = {
    "mxfp4": Mxfp4,
}

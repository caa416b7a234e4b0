"""Mixtures of experts: the routing, and a grouped product for each platform."""

from importlib import import_module
from types import ModuleType

from optimum_tpu.kernels.protocol import Platform


def experts_path(tuned: bool, platform: Platform) -> ModuleType:
    """Returns the module whose `grouped_product` to use. It is imported here, since a JAX may lack another's Pallas."""
    module = platform if tuned and platform != "cpu" else "portable"
    return import_module(f"{__name__}.{module}")

"""The name under which `ceilings.py` imports `RequestSet`."""

from optimum_tpu.tools.bench.request_sets import RequestSet as Job

__all__ = ["Job"]

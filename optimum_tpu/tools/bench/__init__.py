"""Workloads for `optimum-tpu bench`. Each is measured beside its peer, in one run."""

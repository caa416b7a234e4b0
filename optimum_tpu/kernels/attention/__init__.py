"""Attention over a paged cache: a kernel for each accelerator, and a portable path."""

"""Reads quantized checkpoints. Each file format has a `Scheme`, which gives its matrices in one common form."""

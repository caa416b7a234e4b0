"""What XLA's plain operators do badly, for each platform. Written in JAX, with which torch_xla traces kernels too."""

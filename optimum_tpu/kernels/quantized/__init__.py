"""Products with quantized matrices, dense or of experts."""

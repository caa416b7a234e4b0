"""From a transformers module to a graph."""

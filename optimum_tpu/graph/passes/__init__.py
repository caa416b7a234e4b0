"""From the model's graph to the program of one device."""

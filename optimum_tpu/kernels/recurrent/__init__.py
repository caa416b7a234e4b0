"""The layers that keep one state for each sequence."""

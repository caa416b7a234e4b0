"""What helps around a model: `plan`, `doctor` and `bench`."""

"""What stands in for transformers: its loaders, its model object and its pipeline."""

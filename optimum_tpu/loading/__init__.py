"""From a checkpoint, a config or a module to a running engine."""

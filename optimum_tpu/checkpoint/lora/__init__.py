"""LoRA adapters as peft saves them: read, merged into their base model, or kept apart as two factors."""

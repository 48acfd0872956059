"""Reading an answer, comparing it, and rewards. `lora_kit.scores` has the public names."""

"""Ready-made parts for backbones' plugins, which `lora_kit.layers` offers. They have no hooks."""

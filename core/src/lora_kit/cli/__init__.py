"""The command line. A plugin that adds commands builds them with `command`."""

from lora_kit.cli.options import Json, ModelArgument, command

__all__ = ["Json", "ModelArgument", "command"]

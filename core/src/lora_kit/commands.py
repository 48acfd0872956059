"""What a plugin that adds commands needs: options, data files, output. Importing this loads no torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lora_kit.cli.options import (
    DataOption,
    HeldOutOption,
    Json,
    ModelArgument,
    RewardOption,
    RunOption,
    SystemOption,
    command,
)
from lora_kit.cli.printing import print_facts, print_json, print_run, print_table, shown
from lora_kit.common import *
from lora_kit.common.metrics import SHOWN_METRICS, read_metrics
from lora_kit.common.results import growing_output, note_file
from lora_kit.configs import configurable, read_yaml
from lora_kit.data.reading.reader import Reader
from lora_kit.data.reading.rows import Row, RowError
from lora_kit.data.reading.sources import Data, as_sources, data_sources
from lora_kit.data.reading.streams import open_text
from lora_kit.plugin.choices import decoding_options, objective_options
from lora_kit.plugin.methods import built_in
from lora_kit.settings import *

__all__ = [
    "takes", "configurable", "command", "DataOption", "HeldOutOption", "Json", "ModelArgument", "RunOption",
    "SystemOption", "RewardOption", "Settings", "Location", "Numbers", "Dtype", "split_options", "flag",
    "SourceSettings", "ModelSettings", "Plan", "Selection", "ReadSettings", "DataSettings", "SplitSettings",
    "TrainSettings", "NoiseSettings", "DecodeSettings", "GenerationSettings", "EvalSettings",
    "decoding_options", "objective_options",
    "Data", "as_sources", "data_sources", "absolute", "Reader", "Row", "RowError", "open_text", "read_json",
    "read_yaml", "read_metrics", "SHOWN_METRICS", "import_extra",
    "OutputFolder", "Inputs", "new_folder", "cached_folder", "check_replaceable", "staged_file", "text_output",
    "file_output", "growing_output", "note_file", "json_lines", "write_json",
    "LoraKitError", "WarnOnce", "log", "progress", "quiet", "name_some", "suggest", "shown", "size_text", "printable",
    "print_facts", "print_json", "print_run", "print_table", "canvas_view",
]  # fmt: skip


def canvas_view(model: Any) -> AbstractContextManager[Callable[[Any], None]]:
    """Yield a function to call with each update. It draws on standard error, if that is a terminal, and clears up."""
    return built_in("chat.canvas:canvas_view")(model)

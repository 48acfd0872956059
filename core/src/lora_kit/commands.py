"""What a plugin that adds commands needs: options, data files, output. Importing this loads no torch."""

from lora_kit.cli.canvas import canvas_view
from lora_kit.cli.config_files import read_yaml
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
from lora_kit.common import (
    Inputs,
    LoraKitError,
    OutputFolder,
    WarnOnce,
    absolute,
    cached_folder,
    check_replaceable,
    file_output,
    import_extra,
    json_lines,
    log,
    name_some,
    new_folder,
    progress,
    read_json,
    size_text,
    staged_file,
    suggest,
    text_output,
    write_json,
)
from lora_kit.common.errors import printable
from lora_kit.common.logs import quiet
from lora_kit.common.metrics import SHOWN_METRICS, read_metrics
from lora_kit.common.results import growing_output, note_file
from lora_kit.data.reading.reader import Reader
from lora_kit.data.reading.rows import Row, RowError
from lora_kit.data.reading.sources import Data, as_sources, data_sources
from lora_kit.data.reading.streams import open_text
from lora_kit.plugin.choices import decoding_options
from lora_kit.settings import (
    DataSettings,
    DecodeSettings,
    Dtype,
    EvalSettings,
    GenerationSettings,
    Location,
    ModelSettings,
    NoiseSettings,
    Numbers,
    Plan,
    ReadSettings,
    Selection,
    Settings,
    SourceSettings,
    SplitSettings,
    TrainSettings,
    flag,
    split_options,
    takes,
)

__all__ = [
    "takes", "command", "DataOption", "HeldOutOption", "Json", "ModelArgument", "RunOption", "SystemOption",
    "RewardOption",
    "Settings", "Location", "Numbers", "split_options", "ModelSettings", "Plan", "Selection", "ReadSettings",
    "DataSettings", "TrainSettings", "NoiseSettings", "DecodeSettings", "GenerationSettings", "decoding_options",
    "Data", "as_sources", "data_sources", "absolute", "Reader", "Row", "RowError", "read_json", "import_extra",
    "SourceSettings", "OutputFolder", "Inputs", "new_folder", "cached_folder", "open_text", "read_yaml",
    "check_replaceable", "staged_file", "text_output", "file_output", "json_lines", "write_json",
    "log", "progress", "quiet", "print_facts", "print_json", "print_run", "print_table", "printable", "canvas_view",
    "LoraKitError", "SplitSettings", "EvalSettings", "Dtype", "growing_output", "note_file", "read_metrics",
    "SHOWN_METRICS", "WarnOnce", "flag", "name_some", "suggest", "shown", "size_text",
]  # fmt: skip

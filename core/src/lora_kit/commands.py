"""What a plugin that adds commands needs: options, data files, output. Importing this loads no torch."""

from lora_kit.cli.options import DataOption, HeldOutOption, Json, ModelArgument, RunOption, command
from lora_kit.cli.printing import print_facts, print_json, print_run
from lora_kit.common.errors import import_extra
from lora_kit.common.files import check_replaceable, read_json, staged_file, text_output, write_json
from lora_kit.common.progress import log, progress
from lora_kit.data.reading import Reader, Row, RowError
from lora_kit.data.reading.locations import as_sources
from lora_kit.settings import Location, ModelSettings, Plan, ReadSettings, Settings, TrainSettings, split_options

__all__ = [
    "DataOption",
    "HeldOutOption",
    "Json",
    "Location",
    "ModelArgument",
    "ModelSettings",
    "Plan",
    "ReadSettings",
    "Reader",
    "Row",
    "RowError",
    "RunOption",
    "Settings",
    "TrainSettings",
    "as_sources",
    "check_replaceable",
    "command",
    "import_extra",
    "log",
    "print_facts",
    "print_json",
    "print_run",
    "progress",
    "read_json",
    "split_options",
    "staged_file",
    "text_output",
    "write_json",
]

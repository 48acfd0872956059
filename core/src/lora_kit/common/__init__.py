"""Errors, files, hashing, progress and devices: what every layer needs."""

from lora_kit.common.cache import cached_folder
from lora_kit.common.errors import LoraKitError, check_choice, import_extra, name_some, printable, suggest
from lora_kit.common.files import absolute, read_json, staged_file, staged_folder, write_json, write_text
from lora_kit.common.hashing import content_digest, digest, file_digest, named_seed
from lora_kit.common.logs import Advance, WarnOnce, log, progress, quiet, size_text, warn_once
from lora_kit.common.outputs import Inputs, OutputFolder, new_folder
from lora_kit.common.results import check_replaceable, file_output, json_lines, text_output

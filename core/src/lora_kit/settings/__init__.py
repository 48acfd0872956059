"""Every option, declared once. These groups serve the command line, config files and Python alike."""

from lora_kit.settings.base import (
    CONFIG_VERSION,
    FROM_PYTHON,
    RUN_CONFIG,
    RUN_MARK,
    Settings,
    flag,
    overruled_by,
    split_options,
)
from lora_kit.settings.data import DataSettings, ReadSettings, SplitSettings
from lora_kit.settings.decoding import DecodeSettings, EvalSettings, GenerationSettings
from lora_kit.settings.describing import takes
from lora_kit.settings.models import ModelSettings, Plan, Selection, SourceSettings
from lora_kit.settings.training import NoiseSettings, TrainSettings
from lora_kit.settings.values import Dtype, Location, Numbers

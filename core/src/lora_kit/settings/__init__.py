"""Every option, declared once. These groups serve the command line, config files and Python alike."""

from lora_kit.settings.base import CONFIG_VERSION, FROM_PYTHON, RUN_MARK, Settings, flag, split_options
from lora_kit.settings.data import DataSettings, ReadSettings
from lora_kit.settings.models import InitSettings, MergeSettings, ModelSettings, Plan, Selection, SourceSettings
from lora_kit.settings.running import DecodeSettings, EvalSettings
from lora_kit.settings.training import DPOSettings, NoiseSettings, PreferenceSettings, SelfPlaySettings, TrainSettings
from lora_kit.settings.values import Location

__all__ = [
    "CONFIG_VERSION",
    "FROM_PYTHON",
    "RUN_MARK",
    "DPOSettings",
    "DataSettings",
    "DecodeSettings",
    "EvalSettings",
    "InitSettings",
    "Location",
    "MergeSettings",
    "ModelSettings",
    "NoiseSettings",
    "Plan",
    "PreferenceSettings",
    "ReadSettings",
    "Selection",
    "SelfPlaySettings",
    "Settings",
    "SourceSettings",
    "TrainSettings",
    "flag",
    "split_options",
]

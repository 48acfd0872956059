"""What a plugin needs to read another file format or layout of rows. See the `readers` hook."""

from lora_kit.data.reading.formats import FileFormat, Layout
from lora_kit.data.reading.rows import Row, RowError, as_text, field_error, normal_name, parse_json
from lora_kit.data.reading.standard import has_content

__all__ = [
    "FileFormat",
    "Layout",
    "Row",
    "RowError",
    "as_text",
    "field_error",
    "has_content",
    "normal_name",
    "parse_json",
]

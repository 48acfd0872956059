"""What a plugin needs to read another file format, layout of rows or kind of input. See the `readers` hook."""

from lora_kit.data.attachments import Attachments
from lora_kit.data.reading.formats import FileFormat, Layout
from lora_kit.data.reading.rows import Row, RowError, as_text, field_error, normal_name, parse_json
from lora_kit.data.reading.standard import has_content

__all__ = [
    "Attachments",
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

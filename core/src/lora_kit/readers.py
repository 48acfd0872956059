"""What a plugin needs to read another file format, layout of rows or kind of input. See the `readers` hook."""

from lora_kit.data.attachments import Attachments
from lora_kit.data.reading.formats import FileFormat, Layout, RowStore, TemplateRunner
from lora_kit.data.reading.json_files import JsonLines
from lora_kit.data.reading.rows import Row, RowError, as_text, field_error, normal_name, parse_json
from lora_kit.data.reading.standard import has_content

__all__ = [
    "FileFormat", "JsonLines", "RowStore", "Layout", "TemplateRunner", "Attachments",
    "Row", "RowError", "as_text", "field_error", "has_content", "normal_name", "parse_json",
]  # fmt: skip

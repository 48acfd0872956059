"""Tables, plain text, Arrow data, and the layouts of rows that other programs and data sets use."""

from lora_kit.plugin import hookimpl


@hookimpl
def readers() -> list[str]:
    arrow = [f"arrow_data:{name}" for name in ("Parquet", "HubData", "SavedData", "HeldData")]
    return [
        f"{__name__}.{name}"
        for name in ("tables:Table", "tables:PlainText", "json_arrays:AnyJson", *arrow, "layout:KnownLayouts")
    ]

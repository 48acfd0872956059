"""The Dream model, under the Hub's tensor names, which are Llama's."""

from lora_kit.layers import ConfigReader, LlamaModel, LlamaShape


def read_shape(config: ConfigReader) -> LlamaShape:
    # Other types can share these tensor names and still scale or normalise differently.
    config.require(model_type=("Dream", "qwen2", "llama", "mistral"))
    if config.values.get("model_type") in ("Dream", "qwen2"):
        shape = LlamaShape.read(config, qkv_bias=True, output_bias=False)
    else:
        config.require(sliding_window=())
        shape = LlamaShape.read(config)
    config.report_unread("layer_types", "max_window_layers", "sliding_window", "pretraining_tp", "is_llama_config")
    return shape


class Dream(LlamaModel):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__(shape, LlamaShape.block)

"""The options of each function, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import torch

from lora_kit.keywords import LoadOptions, LoopOptions, PlanOptions, ReadOptions


class EncoderOptions(TypedDict, total=False):
    query_masks: int | None
    """Vectors for each query. Default: 4."""
    passage_masks: int | None
    """Vectors for each passage. Default: 4."""
    query_prompt: str | None
    """YAML prompt file for queries."""
    passage_prompt: str | None
    """YAML prompt file for passages."""
    max_length: int | None
    """Most tokens of prompt and text. Only the text is cut. Default: 256."""
    content_filter: bool | None
    """Keep sparse weights only for the text's content words. Default: True."""


class SearchOptions(ReadOptions, total=False):
    mode: Literal["single", "maxsim", "sparse", "hybrid"] | None
    """How to score. One of: single, maxsim, sparse, hybrid. Default: hybrid."""
    top_k: int | None
    """Hits for each query, and the depth of the lists that hybrid joins. Default: 1000."""
    faiss: bool | None
    """Score densely only the candidates that faiss finds. Approximate."""
    probes: int | None
    """With --faiss: clusters to search for each query vector. Default: 32."""
    model: str | None
    """Where the index's model is now, if it has moved."""
    adapter: str | None
    """Where the index's adapter is now, if it has moved."""
    device: str | int | torch.device | None
    """Device of the query encoder. Default: auto."""


class EncoderLoadOptions(LoadOptions, EncoderOptions, total=False):
    backbone: str | None
    """Backbone to use in place of the detected one."""
    adapter: str | None
    """Adapter folder or Hub id to load on the model."""
    dtype: str | torch.dtype | None
    """bf16, fp16, fp32, or auto for one that is fast on the device. Default: auto."""
    device: str | int | torch.device | None
    """cuda, cuda:1, mps, cpu, or auto. Default: auto."""
    quantize: Literal["nf4"] | None
    """Hold the base's projections in 4 bits. One of: nf4."""
    device_map: str | Mapping[str, str | int] | None
    """Spread the layers over devices: auto, or a list such as cuda:0,cuda:1."""


class EncodeOptions(EncoderLoadOptions, ReadOptions, total=False):
    shard_size: int | None
    """Documents in a shard: the unit of resuming and of memory. Default: 2048."""
    part: str | None
    """This process's share, such as 1/4."""
    token_budget: int | None
    """Most tokens in one pass. Default: 4096."""
    resume: bool | None
    """Encode only the shards that the index lacks."""
    overwrite: bool | None
    """Replace the index in the output folder."""


class RetrieverTrainOptions(EncoderLoadOptions, LoopOptions, PlanOptions, ReadOptions, total=False):
    negatives: int | None
    """Most hard negatives for each query in a step. Default: 15."""
    temperature: float | None
    """Divides the dense scores. Default: 0.01."""
    sparse_weight: float | None
    """Weight of the sparse loss. Default: 1.0."""
    config: Any | None
    """Any of these options: a TOML or YAML file, a dict, or a `TrainingArguments`. Keywords win."""
    peft_config: Any | None
    """The adapter's options, as a `LoraConfig` or its dict."""

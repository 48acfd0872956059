"""The options of the retrieval commands."""

from typing import Any, Literal

from pydantic import Field

from lora_kit.commands import Location, Settings


class EncoderSettings(Settings):
    """How texts become vectors. A trained retriever supplies what is left out."""

    query_masks: int = Field(default=4, ge=1, le=1024, description="Vectors for each query.")
    passage_masks: int = Field(default=4, ge=1, le=1024, description="Vectors for each passage.")
    query_prompt: Location | dict[str, Any] | None = Field(default=None, description="YAML prompt file for queries.")
    passage_prompt: Location | dict[str, Any] | None = Field(default=None, description="YAML prompt file for passages.")
    max_length: int = Field(default=256, ge=2, description="Most tokens of prompt and text. Only the text is cut.")
    content_filter: bool = Field(default=True, description="Keep sparse weights only for the text's content words.")


class ContrastiveSettings(Settings):
    """The contrastive losses."""

    negatives: int = Field(default=15, ge=0, description="Most hard negatives for each query in a step.")
    temperature: float = Field(default=0.01, gt=0, description="Divides the dense scores.")
    sparse_weight: float = Field(default=1.0, ge=0, description="Weight of the sparse loss.")


class IndexSettings(Settings):
    """How a corpus is encoded."""

    shard_size: int = Field(default=2048, ge=1, description="Documents in a shard: the unit of resuming and of memory.")
    part: str | None = Field(
        default=None, pattern=r"^\d{1,9}/\d{1,9}$", description="This process's share, such as 1/4."
    )
    token_budget: int = Field(default=4096, ge=1, description="Most tokens in one pass.")
    resume: bool = Field(default=False, description="Encode only the shards that the index lacks.")
    overwrite: bool = Field(default=False, description="Replace the index in the output folder.")


class SearchSettings(Settings):
    """How an index is searched."""

    mode: Literal["single", "maxsim", "sparse", "hybrid"] = Field(default="hybrid", description="How to score.")
    top_k: int = Field(
        default=1000, ge=1, description="Hits for each query, and the depth of the lists that hybrid joins."
    )
    faiss: bool = Field(default=False, description="Score densely only the candidates that faiss finds. Approximate.")
    probes: int = Field(default=32, ge=1, description="With --faiss: clusters to search for each query vector.")
    model: Location | None = Field(default=None, description="Where the index's model is now, if it has moved.")
    adapter: Location | None = Field(default=None, description="Where the index's adapter is now, if it has moved.")
    device: str = Field(default="auto", description="Device of the query encoder.")

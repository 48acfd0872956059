import pytest
import transformers

from images.seeing_toys import write_gemma, write_smolvlm


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    if not hasattr(transformers, "DiffusionGemmaForBlockDiffusion"):
        pytest.skip("needs a transformers that has DiffusionGemma")
    return write_gemma(tmp_path_factory.mktemp("gemma"))

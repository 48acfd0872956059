import functools
import json

import pytest

import lora_kit_lm_eval
from local_tasks import KINDS, write_task


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmark") / "tasks"
    for kind in KINDS:
        write_task(path, kind, kind)
    sampling = {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 5.0, "top_k": -1, "num_beams": 1}
    write_task(path, "sample", "write", repeats=2, generation_kwargs=sampling)
    group = {"group": "suite", "task": ["choose", "continue"], "aggregate_metric_list": [{"metric": "acc"}]}
    (path / "suite.yaml").write_text(json.dumps(group))
    (path / ".ipynb_checkpoints").mkdir()
    (path / ".ipynb_checkpoints/suite.yaml").write_text("group: [")
    return path


@pytest.fixture
def run(folder):
    return functools.partial(lora_kit_lm_eval.benchmark, include_path=folder, draws=4)

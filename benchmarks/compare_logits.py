"""Compares lora-kit's logits with those of a checkpoint's own code, on real weights.

That code needs an older transformers, so it runs in a second environment, which this script calls:

    python -m venv makers && makers/bin/pip install torch accelerate transformers==4.57.6
    python benchmarks/compare_logits.py Dream-org/Dream-v0-Instruct-7B --python makers/bin/python

The second half runs the code that comes with the checkpoint. The two models are loaded one after the other.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TEXTS = ("What is the capital of France?", "Natalia sold 48 clips in April, and half as many in May. " * 6)


def our_logits(options: argparse.Namespace) -> dict:
    import lora_kit

    model = lora_kit.load(
        options.model,
        backbone=options.backbone,
        mask_token=options.mask_token,
        dtype=options.dtype,
        device=options.device,
    )
    sequences = [model.tokenizer.encode(text) + [model.mask_id] * 8 for text in TEXTS]
    with torch.no_grad():
        logits = [part.float().cpu() for part in model.logits(sequences)]
    block = model.block_size if model.pattern == "block-causal" else max(map(len, sequences))
    request = {"folder": str(model.source.folder), "sequences": sequences, "block": block, "device": str(model.device)}
    return {"logits": logits, "request": request | {"dtype": options.dtype}}


def makers_logits(folder: Path) -> None:
    """Runs in the second environment."""
    import transformers

    request = json.loads((folder / "request.json").read_text())
    config = json.loads((Path(request["folder"]) / "config.json").read_text())
    only_auto_model = list(config.get("auto_map", {}).keys() - {"AutoConfig"}) == ["AutoModel"]
    auto = transformers.AutoModel if only_auto_model else transformers.AutoModelForCausalLM
    dtype, device = getattr(torch, request["dtype"]), request["device"]
    model = auto.from_pretrained(request["folder"], trust_remote_code=True, torch_dtype=dtype, device_map=device).eval()
    logits = []
    for ids in request["sequences"]:
        blocks = torch.arange(len(ids), device=device) // request["block"]
        mask = torch.zeros(1, 1, len(ids), len(ids), dtype=dtype, device=device).masked_fill(
            blocks[:, None] < blocks, -torch.inf
        )
        masks = {} if config["model_type"] == "llada" else {"attention_mask": mask}  # its code takes no 4D mask
        with torch.no_grad():
            logits.append(model(input_ids=torch.tensor([ids], device=device), **masks).logits[0].float().cpu())
    torch.save(logits, folder / "logits.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--python", required=True, help="the second environment's interpreter")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backbone")
    parser.add_argument("--mask-token")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of any logit; bfloat16 needs far more")
    options = parser.parse_args()
    ours = our_logits(options)
    gc.collect()  # the other side needs the memory
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "request.json").write_text(json.dumps(ours["request"]))
        subprocess.run([options.python, __file__, "--makers", name], check=True)
        theirs = torch.cat(torch.load(Path(name) / "logits.pt", weights_only=True))
    logits = torch.cat(ours["logits"])
    difference = float((logits - theirs).abs().max())
    agree = int((logits.argmax(-1) == theirs.argmax(-1)).sum())
    print(f"Largest difference {difference:.3g}; the best token agrees at {agree} of {len(logits)} positions.")
    sys.exit(not difference <= options.tolerance)


if __name__ == "__main__":
    makers_logits(Path(sys.argv[2])) if sys.argv[1:2] == ["--makers"] else main()

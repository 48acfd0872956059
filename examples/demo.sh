#!/bin/sh
# Teaches SmolLM2, a causal model, to rewrite dates as a diffusion model.
set -eu
model="HuggingFaceTB/SmolLM2-135M-Instruct --backbone dream --mask-token <empty_output> --template plain"
run=runs/demo

python examples/dates.py runs/dates
echo "== Before"
lora-kit eval $model --data runs/dates/test.jsonl --draws 1 --max-new-tokens 16 --steps 2 --predictions runs/before.jsonl
head -n 3 runs/before.jsonl

echo "== Training"
lora-kit train $model --data runs/dates/train.jsonl --output $run --steps 150 --lr 1.5e-3 --end-tail 4 --overwrite

echo "== After"
lora-kit eval $run --data runs/dates/test.jsonl --draws 1 --predictions runs/after.jsonl
head -n 3 runs/after.jsonl

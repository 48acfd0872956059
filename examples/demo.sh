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
lora-kit train $model --data runs/dates/train.jsonl --output $run --overwrite --end-tail 4 --long-canvas 96 \
    --steps 400 --batch-size 4 --lr 1e-3 --weighting none --min-noise 0.1 --max-noise 1

echo "== After"
lora-kit eval $run --data runs/dates/test.jsonl --draws 1 --predictions runs/after.jsonl
head -n 3 runs/after.jsonl

echo "== On a canvas of 64 tokens"
lora-kit eval $run --data runs/dates/test.jsonl --draws 1 --max-new-tokens 64

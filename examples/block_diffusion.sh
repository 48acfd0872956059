#!/bin/sh
# Teaches SmolLM2, a causal model, the demo's task as a block-diffusion model.
set -eu
run=runs/block-diffusion
[ -f runs/dates/test.jsonl ] || python examples/dates.py runs/dates

lora-kit train HuggingFaceTB/SmolLM2-135M-Instruct --backbone block-diffusion --template plain \
    --data runs/dates/train.jsonl --output $run --steps 150 --lr 1.5e-3 --overwrite
lora-kit eval $run --data runs/dates/test.jsonl --draws 1

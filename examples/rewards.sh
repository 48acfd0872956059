#!/bin/sh
# Teaches the demo's adapter three ways to write a date, then picks one by a reward. Run examples/demo.sh first.
set -eu
data=runs/dates

awk '{ gsub("-", substr("-/.", NR % 3 + 1, 1)); print }' $data/train.jsonl > $data/three-formats.jsonl
lora-kit train runs/demo --data $data/three-formats.jsonl --output runs/three-formats --steps 12 --lr 5e-4 \
    --end-tail 4 --overwrite

# The reward is 1 for the right date with slashes.
tr - / < $data/train.jsonl > $data/slashes.jsonl
tr - / < $data/test.jsonl > $data/test-slashes.jsonl
lora-kit grpo runs/three-formats --data $data/slashes.jsonl --eval-data $data/test-slashes.jsonl --reward exact \
    --output runs/slashes --steps 10 --eval-every 10 --overwrite

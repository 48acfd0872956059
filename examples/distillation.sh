#!/bin/sh
# Teaches the demo's adapter wordy answers, which take many passes, then distils it. Run examples/demo.sh first.
set -eu
data=runs/dates

python examples/dates.py $data
lora-kit train runs/demo --data $data/train-wordy.jsonl --output runs/wordy --steps 80 --batch-size 4 --lr 5e-4 \
    --weighting none --min-noise 0.1 --max-noise 1 --end-tail 4 --overwrite

head -n 128 $data/train-wordy.jsonl > $data/few-wordy.jsonl
lora-kit distill runs/wordy --data $data/few-wordy.jsonl --eval-data $data/test-wordy.jsonl --output runs/distilled \
    --extract '\d+-\d+-\d+' --epochs 4 --batch-size 8 --lr 2e-4 --eval-every 64 --keep-wrong --overwrite

#!/bin/sh
# Half-trains the demo's adapter, then tunes it by DPO and, apart from that, by self-play.
set -eu
model="HuggingFaceTB/SmolLM2-135M-Instruct --backbone dream --mask-token <empty_output> --template plain"
data=runs/dates
shared="--end-tail 4 --overwrite"

python examples/dates.py $data
lora-kit train $model --data $data/train.jsonl --output runs/half --steps 55 --lr 1.5e-3 $shared
lora-kit eval runs/half --data $data/test.jsonl --draws 1

lora-kit dpo runs/half --data $data/train-preferences.jsonl --eval-data $data/test-preferences.jsonl \
    --output runs/dpo --steps 30 --batch-size 8 --lr 3e-4 --eval-every 30 --draws 2 $shared

head -n 64 $data/train.jsonl > $data/few.jsonl
for weight in 0 1; do
    lora-kit spin runs/half --data $data/few.jsonl --output runs/spin-$weight --rounds 2 --batch-size 8 --lr 1e-4 \
        --draws 1 --sft-weight $weight $shared
    lora-kit eval runs/spin-$weight --data $data/test.jsonl --draws 1
done

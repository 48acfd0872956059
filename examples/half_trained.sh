#!/bin/sh
# Half-trains the demo's adapter, then improves it by rewards and by distillation, with 300 dates held out.
# The figures in the docs are for this --adam-eps. For your own runs, leave it out.
set -eu
model="HuggingFaceTB/SmolLM2-135M-Instruct --backbone dream --mask-token <empty_output> --template plain"
data=runs/dates

python examples/dates.py $data
head -n 3700 $data/train.jsonl > $data/seen.jsonl
tail -n 300 $data/train.jsonl > $data/unseen.jsonl
lora-kit train $model --data $data/seen.jsonl --output runs/half-trained --steps 55 --lr 1.5e-3 --end-tail 4 \
    --adam-eps 1e-8 --overwrite
lora-kit eval runs/half-trained --data $data/unseen.jsonl --draws 1

# Partial credit gives a signal where no sampled answer is wholly right. The threshold is the one that `eval` decodes with.
for seed in 0 1 2; do
    lora-kit grpo runs/half-trained --data $data/seen.jsonl --reward exact --reward examples/date_rewards.py:parts \
        --estimator replay --threshold 0.9 --group-size 6 --steps 30 --lr 1e-4 --schedule constant --warmup 2 \
        --clip 0.2 --seed $seed --output runs/half-rewarded-$seed --overwrite
    lora-kit eval runs/half-rewarded-$seed --data $data/unseen.jsonl --draws 1
done

head -n 256 $data/seen.jsonl > $data/few.jsonl
lora-kit distill runs/half-trained --data $data/few.jsonl --epochs 3 --batch-size 8 --lr 7e-4 --entropy-weight 1 \
    --max-entropy 0.1 --output runs/half-distilled --overwrite
lora-kit eval runs/half-distilled --data $data/unseen.jsonl --draws 1

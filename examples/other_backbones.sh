#!/bin/sh
# Teaches the demo's task to a causal model, an encoder and an encoder-decoder. Give a backbone's name to run one.
set -eu
[ -f runs/dates/test.jsonl ] || python examples/dates.py runs/dates

teach() {
    run=runs/dates-$1 model=$2
    shift 2
    lora-kit train "$model" --data runs/dates/train.jsonl --output "$run" --overwrite "$@"
    lora-kit eval "$run" --data runs/dates/test.jsonl --draws 1
}

for backbone in ${*:-causal-lm masked-lm seq2seq-lm}; do
    case $backbone in
    causal-lm) teach causal-lm HuggingFaceTB/SmolLM2-135M-Instruct --template plain --steps 40 --lr 1e-3 ;;
    masked-lm) teach masked-lm answerdotai/ModernBERT-base --steps 100 --lr 1e-3 --end-tail 4 ;;
    seq2seq-lm) teach seq2seq-lm google/flan-t5-small --steps 250 --lr 3e-3 ;;
    esac
done

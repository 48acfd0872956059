#!/bin/sh
# Measures ModernBERT-base as a retriever on a BEIR folder, before and after training: sh examples/retrieval.sh FOLDER
# The figures in the docs are for this --adam-eps. For your own runs, leave it out.
set -eu
beir=$1
base=answerdotai/ModernBERT-base
out=runs/retrieval

measure() {
    lora-kit retrieval encode "$1" --data "$beir/corpus.jsonl" --output "$out/$2" --max-length 224 --shard-size 128 --resume
    for mode in single maxsim sparse hybrid; do
        lora-kit retrieval search "$out/$2" --queries "$beir/queries.jsonl" --mode $mode --output "$out/$2-$mode.txt"
        echo "$2, $mode:"
        lora-kit retrieval eval "$out/$2-$mode.txt" --qrels "$beir/qrels/test.tsv"
    done
}

python examples/beir_pairs.py "$beir" $out/pairs.jsonl
lora-kit retrieval train $base --data $out/pairs.jsonl --output $out/run --max-length 128 --batch-size 24 --lr 5e-4 \
    --adam-eps 1e-8 --temperature 0.02 --token-budget 6144 --save-every 20 --resume
measure $out/run trained
measure $base zero-shot

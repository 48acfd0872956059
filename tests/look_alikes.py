"""Synthetic data in the layouts of public data sets, which the project may not hold."""

import json

from support import write_rows


def turn(speaker, value):
    return {"from": speaker, "value": value}


def tool_chat(n):
    call = json.dumps({"name": "double", "arguments": {"number": n}})
    turns = ("human", f"Double {n}."), ("function_call", call), ("observation", f'{{"is": {2 * n}}}'), ("gpt", "Done.")
    tools = [{"name": "double", "parameters": {"type": "object", "properties": {"number": {"type": "integer"}}}}]
    return {"conversations": [turn(*each) for each in turns], "tools": json.dumps(tools) if n % 3 else "[]"}


ROWS = {
    "gsm8k-test-200.jsonl": lambda n: {"question": f"Ann’s {n} + 1?", "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}"},
    "alpaca_en_demo.json": lambda n: {"instruction": "Repeat it.", "input": "é" * (n % 2), "output": f"It is {n}."},
    "glaive_toolcall_en_demo.json": tool_chat,
    "dpo_en_demo.json": lambda n: {
        "conversations": [turn("system", "Be brief."), turn("human", f"Say {n}.")],
        "chosen": turn("gpt", f"{n}"),
        "rejected": turn("gpt", "No."),
    },
}


def write_look_alike(path):
    if path.name == "cranfield":
        return write_beir(path)
    rows = [ROWS[path.name](n) for n in range(200)]
    if path.suffix == ".jsonl":
        return write_rows(path, rows)
    path.write_text(json.dumps(rows, indent=2, ensure_ascii=False), encoding="utf-8")
    return path


def write_beir(folder):
    (folder / "qrels").mkdir(parents=True)
    corpus = [{"_id": str(n), "title": f"Wing {n}" * (n > 0), "text": "It lifts." * (n > 0)} for n in range(226)]
    write_rows(folder / "corpus.jsonl", corpus)  # the first is empty, as two of Cranfield's are
    write_rows(folder / "queries.jsonl", [{"_id": f"q{n}", "text": f"wing {n}?"} for n in range(1, 226)])
    for split, numbers in (("train", range(1, 151)), ("test", range(151, 226))):
        lines = "".join(f"q{n}\t{n}\t1\nq{n}\t0\t1\n" for n in numbers)
        (folder / f"qrels/{split}.tsv").write_text(f"query-id\tcorpus-id\tscore\n{lines}")
    return folder

"""Rows that come packed stay packed, as separate documents."""

import json


def test_a_backend_that_leaks_across_documents_fails_on_such_a_file(run_matrix, write, pytestconfig):
    rows = [[(7 * row + 11 * n) % 250 for n in range(36)] for row in range(8)]
    marks = {
        "position_ids": [*range(10), *range(14), *range(12)],
        "seq_lengths": [10, 14, 12],
        "attention_mask": [1] * 10 + [2] * 14 + [3] * 12,
    }
    files = [
        str(write(f"{name}.json", json.dumps([{"input_ids": ids, name: mark} for ids in rows])))
        for name, mark in marks.items()
    ]
    run = run_matrix(
        *("--config-dir", pytestconfig.rootpath / "proofs" / "conf", "model=qwen2", "layout=single"),
        *("dtype=fp32", "backend=[hf,leaky_packing]", f"input={json.dumps(files)}", "checks=[logits,loss]"),
    )
    for file in files:
        assert run.statuses(backend="hf", input=file) == {"logits": "pass", "loss": "pass"}
        row = run.row("logits", backend="leaky_packing", input=file)
        assert (row["status"], row["where"]) == ("fail", "lm_head")
        assert "times the floor" in row["reason"]
    assert "The rows are packed, and hold 24 documents." in (run.out / "parity.md").read_text()

"""lm-evaluation-harness scores a local task through gpud, and with transformers."""

import json
import os

import numpy as np

from tests.support.daemons import LOGPROB_TOLERANCE

QUESTIONS = [
    ("What is the capital of Norway?", "Oslo", "Bergen", "Stockholm"),
    ("Which planet is closest to the sun?", "Mercury", "Venus", "Mars"),
    ("What do bees make?", "honey", "olive oil", "silk"),
    ("How many legs has a spider?", "eight", "six", "twelve"),
    ("Who wrote Peer Gynt?", "Henrik Ibsen", "Knut Hamsun", "August Strindberg"),
    ("What is 17 times 23?", "391", "381", "411"),
    ("Which river flows through Köln?", "the Rhine", "the Danube", "the Elbe"),
    ("What is the chemical symbol of tin?", "Sn", "Ti", "Tn"),
    ("Which city is the furthest south?", "Hobart", "Sydney", "Cape Town"),
    ("Which word has the most letters?", "strengths", "banana", "area"),
    ("What is the third prime after 50?", "61", "59", "57"),
    ("Which is the lightest of these metals?", "lithium", "aluminium", "iron"),
]
"""The first answer is the right one."""


def test_the_score_is_that_of_transformers(tmp_path):
    import lm_eval

    rows = (json.dumps({"question": question, "choices": choices, "gold": 0}) for question, *choices in QUESTIONS)
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }

    def evaluate(kind, arguments, **options):
        found = lm_eval.simple_evaluate(kind, arguments, [dict(task)], bootstrap_iters=0, **options)
        likelihoods = [answer[0] for sample in found["samples"]["quiz"] for answer in sample["filtered_resps"]]
        return [found["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")], np.array(likelihoods)

    folder, url = os.environ["MODEL"], "http://127.0.0.1:8620/v1/completions"
    scores, likelihoods = evaluate("local-completions", f"model=granite,base_url={url},tokenizer={folder}")
    wanted, reference = evaluate("hf", f"pretrained={folder},dtype=float32", device="cpu", batch_size=12)
    errors = np.abs(likelihoods - reference)
    print(f"acc and acc_norm: {scores}; transformers: {wanted}; errors: mean {errors.mean()}, most {errors.max()}")
    assert scores == wanted and errors.mean() < LOGPROB_TOLERANCE

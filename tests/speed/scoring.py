"""Benchmark scoring against lm-evaluation-harness, on the same model and text"""

import json
import random
import re
import sys

from oellm.weights.hub_model import hub_folder
from tests.speed.measure import REPEATS, Result
from tests.support.commands import REFERENCES, ROOT
from tests.support.commands import run as run_command

MODEL, SEQ_LEN, ITEMS = "HuggingFaceTB/SmolLM2-135M", 512, 16
# One process, so that both have the same threads. Each is timed from text to likelihoods, with its model loaded.
BOTH = """
import json, os, statistics, sys, time, types
from pathlib import Path
import torch
import oellm.data.text.codec
# oellm keeps the tokenizers 1.0 that it has imported. The harness imports the older one among the references.
for name in [name for name in sys.modules if name.partition(".")[0] == "tokenizers"]:
    del sys.modules[name]
sys.path.insert(0, os.environ["REFERENCES"])
from lm_eval.models.huggingface import HFLM
from oellm.evaluation import standalone
from oellm.evaluation.protocols import Benchmark, Prompts, _detokenized
from oellm.evaluation.tasks import Task
from oellm.weights.stored import find_model

folder, seq_len, repeats = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
stored = find_model(folder)
prompts = Prompts(stored.tokenizer(), stored.shape.vocab_size)
scorer = standalone.scorer_of(standalone.open_model(stored, seq_len, torch.device("cpu"), "float32"))
harness = HFLM(folder, max_length=seq_len, batch_size=16, device="cpu", dtype="float32")

def ours(task):
    return scorer.likelihoods(Benchmark(task, prompts, seq_len).requests, standalone.BATCH_TOKENS["cpu"])[:, 0].sum()

def theirs(task):
    def asked(arguments):
        return [types.SimpleNamespace(args=each) for each in arguments]
    if task.protocol == "wikitext":
        return sum(harness.loglikelihood_rolling(asked((_detokenized(page),) for page in task.items()), True))
    if task.protocol == "lambada":
        pairs = [(text[: text.rindex(" ")], text[text.rindex(" ") :]) for text in task.items()]
    else:
        pairs = [(item.context, " " + choice) for item in task.items() for choice in item.choices]
    return sum(likelihood for likelihood, _ in harness.loglikelihood(asked(pairs), True))

results = {}
for path in map(Path, sys.argv[4:]):
    task, seconds, sums = Task(path.stem, path.stem, path), {ours: [], theirs: []}, {}
    for side in [ours, theirs] * repeats:
        began = time.process_time()
        sums[side] = side(task)
        seconds[side].append(time.process_time() - began)
    assert abs(sums[ours] / sums[theirs] - 1) < 1e-4, sums
    results[task.name] = [statistics.median(each) for each in seconds.values()]
print(json.dumps(results))
"""


def run(scratch):
    generator = random.Random(0)
    words = re.findall(
        r"\w+", "the a river town old new ran stood over under and of in light stone people winter market"
    )

    def text(least, most):
        return " ".join(generator.choices(words, k=generator.randint(least, most)))

    files = {
        "lambada": [{"text": text(50, 100)} for _ in range(ITEMS)],
        "multiple_choice": [
            {"context": text(10, 40), "choices": [text(3, 25) for _ in range(4)], "answer": 0}
            for _ in range(ITEMS // 2)
        ],
        "wikitext": [{"page": text(1000, 1000)}],
    }
    for name, records in files.items():
        (scratch / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    arguments = [hub_folder(MODEL, download=True), SEQ_LEN, REPEATS, *(scratch / name for name in files)]
    variables = {"PYTHONPATH": ROOT, "REFERENCES": REFERENCES, "HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": 0}
    output = run_command([sys.executable, "-c", BOTH, *arguments], env=variables, timeout=3600).stdout
    for name, (ours, theirs) in json.loads(output.splitlines()[-1]).items():
        baseline = f"the harness {theirs:.1f} s ({theirs / ours:.2f}x)"
        yield Result(f"{name}, one thread", f"{ours:.1f} s of CPU time", baseline, "at least as fast", ours <= theirs)

"""Job files and run folders of a model that trains in moments."""

import json

import tomli_w

from oellm.planning.schedule import resolve_learning_rates
from oellm.run.checkpoint_folder import Progress

TINY = {
    "model.dim": 32,
    "model.n_layers": 2,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.head_dim": 8,
    "model.hidden_dim": 64,
    "training.seq_len": 32,
    "training.local_batch_size": 2,
    "training.global_batch_size": 12,
    "training.steps": 6,
    "optimizer.lr": 3e-3,
    "metrics.log_freq": 1,
}
MEASURED = {"tokens_per_second", "mfu", "memory_gib", "time"}  # What differs between equal runs.


def write_job(path, settings):
    """`settings` are by dotted key. One that is None is left out."""
    tables = {}
    for name, value in settings.items():
        section, key = name.split(".", 1)
        if value is not None:
            tables.setdefault(section, {})[key] = str(value) if hasattr(value, "__fspath__") else value
    path.write_text(tomli_w.dumps(tables))
    return path


def metrics(run_folder):
    return [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().splitlines()]


def losses(run_folder):
    return [line["loss"] for line in metrics(run_folder) if "loss" in line]


def status(run_folder):
    return json.loads((run_folder / "status.json").read_text())


def schedule_of(job):
    """The schedule of a new run of the job."""
    _, learning_rates = resolve_learning_rates(job, Progress(), warnings=[])
    return learning_rates.schedule

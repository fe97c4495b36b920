"""A job's `[benchmarks]`. Every file is read here, so that a mistake shows before the job queues. Torch-free."""

from __future__ import annotations

from pathlib import Path

from oellm.config.job import Job
from oellm.errors import UserError
from oellm.evaluation import tasks as known
from oellm.evaluation.tasks import PUBLISHED, Task

_FILE_KEYS = {f"benchmarks.{name}_path": name for name in ("wikitext2", "wikitext103", "lambada")}


def open_tasks(job: Job) -> list[Task]:
    tasks: list[Task] = []
    for key in ("benchmarks.tasks", *_FILE_KEYS, "benchmarks.multiple_choice") if job["benchmarks.enable"] else ():
        try:
            for task in _tasks_of(job, key) if job[key] else ():
                task.items()
                tasks.append(task)
            known.require_distinct(tasks)
        except UserError as error:
            raise job.error(key, f"cannot be scored: {error}") from None
    for name in ("freq", "limit", "batch_size") if job["benchmarks.enable"] and not tasks else ():
        job.warn_if_changed(f"benchmarks.{name}", "without a benchmark in benchmarks.tasks")
    if tasks and job["parallelism.pipeline_parallel_degree"] > 1:
        job.warn_if_changed("benchmarks.batch_size", "in a pipeline, whose batches are those of training")
    return tasks


def _tasks_of(job: Job, key: str) -> list[Task]:
    limit = job["benchmarks.limit"]
    if key in _FILE_KEYS:
        return [Task(_FILE_KEYS[key], PUBLISHED[_FILE_KEYS[key]].protocol, Path(job[key]), limit)]
    if key == "benchmarks.multiple_choice":
        return [known.own_questions(Path(path), limit) for path in job[key]]
    folder = known.folder_with(job[key], job["benchmarks.folder"])
    job["benchmarks.folder"] = str(folder)
    return [known.prepared_task(name, folder, limit) for name in job[key]]

"""Open a job's `[benchmarks]`. Every file is read here, so that a mistake shows before the job queues."""

from __future__ import annotations

from pathlib import Path

from oellm.config.job import Job
from oellm.errors import UserError
from oellm.evaluation import tasks as known
from oellm.evaluation.tasks import PUBLISHED, Task

_NAMED = "benchmarks.tasks"
_FOLDER = "benchmarks.folder"
_OWN_QUESTIONS = "benchmarks.multiple_choice"
_TASK_OF_FILE_KEY = {f"benchmarks.{name}_path": name for name in ("wikitext2", "wikitext103", "lambada")}


def open_benchmarks(job: Job, warnings: list[str]) -> tuple[Job, list[Task]]:
    """Return the tasks, and the job with the folder in which the named ones were found."""
    if not job["benchmarks.enable"]:
        return job, []
    tasks: list[Task] = []
    for key in (_NAMED, *_TASK_OF_FILE_KEY, _OWN_QUESTIONS):
        if not job[key]:
            continue
        try:
            if key == _NAMED:
                job = job.with_values({_FOLDER: str(known.folder_with(job[key], job[_FOLDER]))})
            for task in _tasks_of(job, key):
                task.items()
                tasks.append(task)
            known.require_distinct(tasks)
        except UserError as error:
            raise job.error(key, f"cannot be scored: {error}", unreadable=_paths_of(job, key)) from None

    if not tasks:
        for name in ("freq", "limit", "batch_size"):
            warnings += job.unused(f"benchmarks.{name}", "without a benchmark in benchmarks.tasks")
    elif job["parallelism.pipeline_parallel_degree"] > 1:
        warnings += job.unused("benchmarks.batch_size", "in a pipeline, whose batches are those of training")
    return job, tasks


def _paths_of(job: Job, key: str) -> list[str]:
    if key == _OWN_QUESTIONS:
        return job[key]
    if key == _NAMED:
        return [job[_FOLDER] or ""]
    return [job[key]]


def _tasks_of(job: Job, key: str) -> list[Task]:
    limit = job["benchmarks.limit"]
    if key == _NAMED:
        return [known.prepared_task(name, Path(job[_FOLDER]), limit) for name in job[key]]
    if key == _OWN_QUESTIONS:
        return [known.own_questions(Path(path), limit) for path in job[key]]
    name = _TASK_OF_FILE_KEY[key]
    return [Task(name, PUBLISHED[name].protocol, Path(job[key]), limit)]

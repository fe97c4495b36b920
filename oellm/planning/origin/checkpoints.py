"""Where a new run starts: at another run's checkpoint, or at nothing. And what may differ from a checkpoint."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm.config.job import Job
from oellm.config.key import Affects, MayChange, show
from oellm.data.loading.mixing import Cursor
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.files import sha256_json
from oellm.models.description import Sizes
from oellm.planning.origin.origin import INITIAL_STEP, LOAD_PATH, MODEL_ONLY
from oellm.run import checkpoint_folder as folder
from oellm.run.branching import secured_parent
from oellm.run.checkpoint_folder import Progress, Saved
from oellm.run.folder import RunFolder

ELSEWHERE = "Restore it, or give a new job.dump_folder."


def find_parent(job: Job, run: RunFolder) -> Saved | None:
    """The checkpoint of ours that a new run starts from."""
    if not job[LOAD_PATH]:
        if job[INITIAL_STEP] > 0:
            raise job.error(INITIAL_STEP, f"numbers the steps after loaded weights, so it needs {LOAD_PATH}.")
        job.warn_if_changed(MODEL_ONLY, f"without {LOAD_PATH}")
        return None
    path = Path(job[LOAD_PATH])
    parent = secured_parent(run, job[LOAD_PATH])
    if not parent and (parent := checkpoint_in(path)):
        job[LOAD_PATH] = str(parent.path)
    if not parent:
        problem = f"has no sound {folder.DESCRIPTION}, nor checkpoints that have one" if path.exists() else "is missing"
        raise job.error(LOAD_PATH, f"names {path}, which {problem}. Name a run folder, a checkpoint or a model.")
    if damage := parent.missing_file():
        raise job.error(LOAD_PATH, f"is damaged: in {parent.path}, {damage}. Take another step.")
    if not job[MODEL_ONLY] and job[INITIAL_STEP] not in (-1, parent.cursor.step):
        raise job.error(INITIAL_STEP, f"needs {MODEL_ONLY} = true: a whole checkpoint brings its own step.")
    return parent


def checkpoint_in(path: Path) -> Saved | None:
    return folder.read_saved(path) or folder.newest_saved(path) or folder.newest_saved(RunFolder(path).checkpoints)


def check_same_start(job: Job, run: RunFolder, resumes: Saved) -> None:
    """The keys that name a run's first weights are spent once it has its own. Others would ask for a new run."""
    started_otherwise = f"but {run.path} has begun, and it started otherwise. A branch needs a new job.dump_folder."
    recorded = resumes.progress.parent
    if job[LOAD_PATH]:
        named = Path(job[LOAD_PATH]).resolve()
        if named == run.path.resolve() or named.is_relative_to(run.checkpoints.resolve()):
            raise job.error(LOAD_PATH, "lies in this run's own folder. A branch needs a new job.dump_folder.")
        if not recorded or _is_another_checkpoint(named, recorded):
            raise job.error(LOAD_PATH, f"is {job[LOAD_PATH]}, {started_otherwise}")
        if Path(recorded["path"]).resolve().is_relative_to(named):
            job[LOAD_PATH] = recorded["path"]
        else:
            job.warn(
                LOAD_PATH, f"has no effect: the run began with {recorded['path']}, and resumes from {resumes.path}."
            )
    for key in (MODEL_ONLY, INITIAL_STEP):
        if recorded and job[key] not in (resumes.settings[key], job.keys[key].default):
            raise job.error(key, f"is {show(job[key])}, {started_otherwise}")


def _is_another_checkpoint(named: Path, recorded: dict[str, Any]) -> bool:
    """A parent may have moved. Where its step is gone as well, nothing tells."""
    step = f"step-{recorded['step']}"
    if Path(recorded["path"]).resolve().is_relative_to(named):
        return False
    places = (named, named / step, RunFolder(named).checkpoints / step)
    found = next(filter(None, map(folder.read_saved, places)), None)
    if found:
        return sha256_json(found.files) != recorded.get("sha256")
    return named.exists() and Path(recorded["path"]).exists()


def initial_progress(job: Job, parent: Saved | None) -> Progress:
    if not parent:
        return Progress()
    record = {"path": job[LOAD_PATH], "step": parent.cursor.step, "sha256": sha256_json(parent.files)}
    if not job[MODEL_ONLY]:
        return replace(parent.progress, parent={**record, "model_only": False})
    step = max(job[INITIAL_STEP], 0)
    return Progress(Cursor(step), schedule_start=step, parent={**record, "model_only": True})


def check_same_model(job: Job, tokenizer: Tokenizer, weights: Sizes | None, saved: Saved, is_branch: bool) -> None:
    remedy = "Use that run's setting." if is_branch else ELSEWHERE
    if tokenizer.digest != saved.identity["tokenizer"]:
        raise job.error("model.tokenizer_path", f"is not the tokenizer of {saved.path}. {remedy}")
    allowed = [MayChange.ON_RESUME]
    if is_branch:
        allowed.append(MayChange.IN_A_BRANCH)
    if is_branch and job[MODEL_ONLY]:
        allowed.append(MayChange.WITH_WEIGHTS_ALONE)
    fixed = [name for name, key in job.keys.items() if key.may_change not in allowed]
    if bool(job["model.moe_bias_rate"]) != bool(saved.settings["model.moe_bias_rate"]):  # The bias is a weight.
        fixed.append("model.moe_bias_rate")
    for key in fixed:
        if job[key] != (was := saved.settings.get(key, job.keys[key].default)):
            raise job.error(key, f"is {show(job[key])}, but {saved.path} has {show(was)}. {remedy}")
    for name in {**weights, **saved.weights} if weights else ():
        now, was = (list(sizes.get(name, ())) or "absent" for sizes in (weights or {}, saved.weights))
        if now != was:
            raise job.error(
                "job.plugin", f"makes another model: {name} is {now} here and {was} in {saved.path}. {remedy}"
            )
    for key in [name for name in job.keys if job.keys[name].affects is Affects.INITIAL_WEIGHTS]:
        if is_branch and job.wrote(key) and job[key] != saved.settings.get(key):
            job.warn(key, f"does not change the weights, which come from {saved.path}.")

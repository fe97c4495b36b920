"""`translate`, which turns what a user wrote into our own keys.

No key of another project is silently ignored. It is read as ours, does nothing at its default, draws a note where the
run is still what was meant, or is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.foreign import titan_oellm, torchtitan
from oellm.config.foreign.draft import Draft
from oellm.config.foreign.schedules import read_older_schedule
from oellm.config.foreign.spellings import respell
from oellm.config.foreign.unsupported import drop_unsupported
from oellm.config.job import COMMAND_LINE, Project, Source
from oellm.config.key import show
from oellm.errors import UserError


@dataclass(frozen=True)
class Translation:
    """A job file and its flags in our own keys."""

    values: dict[str, Any]  # What was written, and the other project's defaults for what was not.
    origins: dict[str, str]  # Where each key was written, under our name and under the user's.
    source: Source
    notes: list[str]
    refused_unless_begun: list[UserError]


def translate(path: Path, file: Mapping[str, Any], flags: Mapping[str, Any]) -> Translation:
    """Translate the keys of the job file at `path` and of the flags, which override them. Neither is changed."""
    of_file = Draft.of(file, str(path))
    of_flags = Draft.of(flags, COMMAND_LINE)
    as_written = of_file.overridden_by(of_flags)
    source = _recognize(as_written)
    if source.is_titan_oellm:
        titan_oellm.drop_unread_keys(of_file, as_written, source)

    # The two are respelled apart, so a flag overrides the file under any name.
    model = torchtitan.ARCHITECTURES.get(as_written["model.name"], as_written["model.name"])
    respell(of_file, model, source)
    respell(of_flags, model, source)
    draft = of_file.overridden_by(of_flags)

    # What is left has a meaning only together with other keys.
    if source.is_titan_oellm:
        titan_oellm.set_defaults(draft, source)
    if source.has_stock_model:
        torchtitan.read_model(draft)
    read_older_schedule(draft, source)
    _read_run_folder(draft)
    _read_model_keys(draft, source)
    _read_batch_keys(draft)
    _choose_data_path(draft, source)
    refused_unless_begun = _check_validation_length(draft, source)
    drop_unsupported(draft)
    return Translation({**draft.defaults, **draft.written}, draft.origins, source, draft.notes, refused_unless_begun)


def _recognize(draft: Draft) -> Source:
    has_stock_model = draft["model.name"] in torchtitan.ARCHITECTURES
    if titan_oellm.import_keys(draft):
        # A dump names the file that it was made from.
        return Source(Project.TITAN_OELLM, has_stock_model, is_dump="job.config_file" in draft)
    if has_stock_model:
        return Source(Project.TORCHTITAN, has_stock_model)
    return Source()


def _read_run_folder(draft: Draft) -> None:
    if draft.take("job.continue_training") and not draft["checkpoint.enable"]:
        draft.note("job.continue_training", "has no effect: a run always resumes, and checkpoint.enable makes it save.")

    theirs = "job.experiment_folder"
    ours = "job.dump_folder"
    experiment = draft.take(theirs)
    if not experiment:
        return
    if draft.is_flag(ours) and not draft.is_flag(theirs):
        draft.note(theirs, f"has no effect: the flag {ours} names the whole run folder.")
    elif ours in draft and not Path(experiment).is_absolute():
        # A leading ./ says where the folder starts, and Path would drop it.
        draft.read_as(theirs, {ours: f"{draft[ours].rstrip('/')}/{experiment}"})
    else:
        draft.read_as(theirs, {ours: experiment})


def _read_model_keys(draft: Draft, source: Source) -> None:
    if "model.tie_embedding" in draft:  # For gpt_plus it has been respelled.
        is_tied = draft.take("model.tie_embedding")
        if is_tied and not draft["model.enable_weight_tying"]:
            raise draft.error("model.tie_embedding", "is a key of gpt_plus. Use model.enable_weight_tying.")
        if not source.is_titan_oellm:
            draft.defaults.setdefault("model.enable_weight_tying", is_tied)

    if draft["model.attn_mask_type"] == "block_causal":  # That uses FlexAttention anyway.
        draft.take("model.use_flex_attn")

    theirs = "checkpoint.initial_load_in_hf"
    ours = "checkpoint.initial_load_path"
    if draft[theirs] and not draft[ours]:  # TorchTitan then takes the weights that lie beside the tokenizer.
        if not draft["model.tokenizer_path"]:
            raise draft.error(theirs, f"needs the model's folder, in {ours} or model.hf_assets_path.")
        draft.take(theirs)
        draft.read_as(theirs, {ours: draft["model.tokenizer_path"]})


def _read_batch_keys(draft: Draft) -> None:
    """Titan-OELLM has these keys twice, and reads only those of [training]."""
    for name in ("seq_len", "local_batch_size"):
        theirs = f"data.{name}"
        ours = f"training.{name}"
        if theirs not in draft:
            continue
        if ours not in draft:
            draft.defaults[ours] = draft.converted(theirs, ours, draft.take(theirs))
            draft.note(theirs, f"is read as {ours}, unless a checkpoint gives that. Titan-OELLM ignores it.")
        elif draft[theirs] == draft[ours]:
            draft.take(theirs)


def _choose_data_path(draft: Draft, source: Source) -> None:
    """Titan-OELLM's launcher sets both paths, and the loader's name picks the one that is read."""
    names_loader = "data.dataloader" in draft
    loader = draft.take("data.dataloader")
    has_both = draft["data.data_prefix"] and draft["data.chunks_dir"]
    if not has_both or not (names_loader or source.is_titan_oellm):
        return
    if loader == "MMapDataset":
        read, unread = "data.data_prefix", "data.chunks_dir"
    else:
        read, unread = "data.chunks_dir", "data.data_prefix"
    was_meant_to_override = draft.is_flag(unread) and not draft.is_flag(read)
    if was_meant_to_override or not names_loader:
        draft.note(unread, f"has no effect: data.dataloader = {show(loader)} reads {read}. Keep one of the two.")
    draft.written[unread] = []


def _check_validation_length(draft: Draft, source: Source) -> list[UserError]:
    """TorchTitan validates at a length of its own. Titan-OELLM, like us, takes that of training."""
    theirs = "validation.seq_len"
    length = draft["training.seq_len"]
    if theirs not in draft:
        return []
    if draft[theirs] == length:
        draft.take(theirs)
    elif draft["validation.enable"] and not source.is_titan_oellm:
        draft.take(theirs)
        problem = f"must equal training.seq_len = {length}, the length that validation has. Remove the key."
        return [draft.error(theirs, problem)]
    return []

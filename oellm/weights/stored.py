"""What a path or a hub name holds, from its descriptions alone. Torch-free."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oellm import console
from oellm.config.flavors import FLAVORS, flavor_shape, resolve_shape
from oellm.config.job import Job
from oellm.config.schema import KEYS
from oellm.config.toml_file import read_toml
from oellm.data.store.corpus import Corpus
from oellm.data.tokenizer.files import VOCABULARY_FILES
from oellm.data.tokenizer.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.files import read_json, sha256_json
from oellm.models.shape import Shape
from oellm.plugin_loading.plugin_file import Plugin
from oellm.plugin_loading.trust import require_trust
from oellm.run import checkpoint_folder as folder
from oellm.run.allocations import allocation_of_step, read_allocations
from oellm.run.checkpoint_folder import Saved
from oellm.run.folder import RunFolder
from oellm.weights import first_release, hub_model, hugging_face
from oellm.weights.usage import Usage, declared_usage, generation_in

OURS, TITAN_OELLM, HUGGING_FACE = "oellm", "Titan-OELLM", "Hugging Face"
# The keys that Titan-OELLM lays over a flavor. Its dumps list each one that their version has.
_TITAN_OELLM_KEYS = (
    *("vocab_size", "dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "enable_weight_tying"),
    *("norm_eps", "qk_norm", "rope_theta", "moe_enabled", "moe_inter_dim"),
)
_TITAN_BIAS_RATE = 1e-3


@dataclass(frozen=True)
class StoredModel:
    kind: str
    path: Path  # The folder of the weights.
    shape: Shape
    max_length: int
    tokenizer_name: str
    step: int | None = None
    saved: Saved | None = None  # Only for our own checkpoints.

    @property
    def run(self) -> RunFolder | None:
        return run_around(self.path) if self.saved else None

    def allocation(self) -> dict[str, Any] | None:
        """The provenance of the last step, unless the checkpoint has left its run folder."""
        return allocation_of_step(read_allocations(self.run), self.step or 0) if self.run else None

    def tokenizer(self, name: str | None = None) -> Tokenizer:
        """As the model was trained with it. `name` is for a model whose tokenizer has moved."""
        tokenizer = self.tokenizer_files(name)
        return self.usage(tokenizer).applied_to(tokenizer)

    def tokenizer_files(self, name: str | None = None) -> Tokenizer:
        """With the markers and settings that the files declare."""
        try:
            found = find_tokenizer(name or self.tokenizer_name or str(self.path), download=bool(name))
        except UserError as error:
            raise UserError(f"{error}{'' if name else ' --tokenizer names another place.'}") from None
        tokenizer = trained_reading(found, self.saved) if self.saved else found
        made_by = (self.allocation() or {}).get("tokenizer") if name else None
        if not tokenizer or (made_by and not tokenizer.with_rules_of(made_by)):
            raise UserError(f"{found.name} is not the tokenizer of {self.path}. Give that one as --tokenizer.")
        # A model may lack an added token, such as one for padding. `Prompts` refuses a text that has it.
        if not self.saved and tokenizer.vocab_size > self.shape.vocab_size:
            added = {token["id"] for token in tokenizer.spec().get("added_tokens") or []}
            if not added.issuperset(range(self.shape.vocab_size, tokenizer.vocab_size)):
                raise UserError(
                    f"{tokenizer.name} has {tokenizer.vocab_size:,} ids, and {self.path} only "
                    f"{self.shape.vocab_size:,}. Give the model's own --tokenizer."
                )
        return tokenizer

    def usage(self, tokenizer: Tokenizer, corpora: Sequence[Corpus] = ()) -> Usage:
        """`tokenizer` is the model's. `corpora` may hold its data, which only the first release's checkpoints need."""
        if not self.saved:
            return declared_usage(tokenizer, self.max_length, generation_in(self.path))
        if recorded := self.saved.identity.get("usage"):
            return Usage(**recorded)
        parent = _parent_of(self.saved)
        inherited = parent.usage(tokenizer, corpora) if parent else None
        return first_release.usage_of(self.saved, tokenizer, self.max_length, inherited, corpora)

    def plugin(self) -> Plugin | None:
        """The run's own copy, where it changes the model."""
        if not self.saved or not (name := self.saved.settings.get("job.plugin")):
            return None
        path, allocation = Path(name), self.allocation()
        if self.run and allocation and allocation["plugin"]:
            path = self.run.plugin_copy(allocation["plugin"]["name"], allocation["plugin"]["sha256"])
        if not path.is_file():
            raise UserError(f"{self.path} was trained with the plug-in {path}, which is missing. Restore it.")
        plugin = Plugin(path, path.read_bytes())
        require_trust(path, plugin.digest)
        return plugin if plugin.changes_model else None


def find_model(name: str, step: int | None = None, download: bool = True) -> StoredModel:
    """Of a run, the checkpoint of `step`, or else the newest."""
    paths = model_folders(name, download)
    if step is None:
        return describe(paths[-1])
    by_step = {_step_of(path): path for path in paths}
    if step not in by_step:
        known = ", ".join(str(step) for step in by_step if step is not None) or "none"
        raise UserError(f"{name} has no checkpoint of step {step}. It has: {known}.")
    return describe(by_step[step])


def model_folders(name: str, download: bool = True) -> list[Path]:
    """One folder; or of a run, every checkpoint, the oldest first."""
    path = Path(name).expanduser().absolute()
    if not path.exists():
        return [hub_model.hub_folder(name, download)]
    if any((path / mark).is_file() for mark in (folder.DESCRIPTION, ".metadata", "config.json")):
        return [path]
    steps = folder.step_folders(path) or folder.step_folders(RunFolder(path).checkpoints)
    # TorchTitan writes `.metadata` last, straight into `step-N`.
    if finished := [step for step in steps if (step / ".metadata").exists() or (step / folder.DESCRIPTION).exists()]:
        return finished[::-1]
    if RunFolder(path).config.exists():
        raise UserError(f"The run {path} has no checkpoint yet.")
    raise UserError(f"{path} holds no model. Name a run folder, a checkpoint, or a folder with a config.json.")


def describe(path: Path) -> StoredModel:
    if saved := folder.read_saved(path):
        return describe_saved(saved)
    if (path / "config.json").is_file():
        return _hugging_face(path)
    if (path / folder.DESCRIPTION).exists() or run_around(path):
        raise UserError(f"{path} is damaged: {folder.UNDESCRIBED}. Take another step.")
    return _titan_oellm(path)


def job_of(saved: Saved) -> Job:
    job = Job(saved.path / folder.DESCRIPTION)
    job.values |= saved.settings
    return job


def _step_of(path: Path) -> int | None:
    number = path.name.removeprefix("step-")
    return int(number) if number != path.name and number.isdecimal() else None


def run_around(checkpoint: Path) -> RunFolder | None:
    """The run that saved it. The checkpoint may be named by a link, and the run's `checkpoint` may be one."""
    place = checkpoint.resolve()
    for candidate in _runs_that_may_hold(checkpoint):
        run = RunFolder(candidate)
        is_a_run = run.provenance.exists() or run.lock.exists()
        if is_a_run and place in ((run.checkpoints / name).resolve() for name in (checkpoint.name, place.name)):
            return run
    return None


def _runs_that_may_hold(checkpoint: Path) -> Iterator[Path]:
    yield checkpoint.resolve().parent.parent
    yield checkpoint.parent.parent
    if checkpoint.is_symlink():
        yield (checkpoint.parent / checkpoint.readlink()).parent.parent
    if saved := folder.read_saved(checkpoint):
        yield Path(saved.settings["job.dump_folder"])


def trained_reading(tokenizer: Tokenizer, saved: Saved) -> Tokenizer | None:
    """The reading of the tokenizer's files that the checkpoint was trained with, if there is one."""
    digest = saved.identity["tokenizer"]
    tokenizer = tokenizer.as_recorded(digest)
    if tokenizer.digest != digest:
        return None
    if usage := saved.identity.get("usage"):
        return tokenizer.with_rules_of(usage["tokenizer"])
    written = tokenizer.written()
    has_other_rules = written.meaning_digest != tokenizer.meaning_digest or not tokenizer.is_settled
    return written if written.digest == digest and has_other_rules else tokenizer


def describe_saved(saved: Saved) -> StoredModel:
    job, run = job_of(saved), run_around(saved.path)
    has_copy = run and any((run.tokenizer / name).is_file() for name in VOCABULARY_FILES)
    tokenizer = str(run.tokenizer) if run and has_copy else job["model.tokenizer_path"]
    shape = resolve_shape(job, job["model.vocab_size"])
    if usage := saved.identity.get("usage"):
        inherited = usage["context"]
    elif parent := _parent_of(saved):
        inherited = parent.max_length
    else:
        inherited = first_release.imported_context(saved, Path(tokenizer))
    context = max(job["training.seq_len"], inherited)
    return StoredModel(OURS, saved.path, shape, context, tokenizer, saved.cursor.step, saved)


def _parent_of(saved: Saved) -> StoredModel | None:
    """Where it is still there, and is still what the run started from."""
    record = saved.progress.parent
    if not record or not Path(record["path"]).is_dir():
        return None
    with contextlib.suppress(UserError, OSError):
        own = folder.read_saved(Path(record["path"]))
        if record.get("sha256") == (sha256_json(own.files) if own else None):
            return describe(Path(record["path"]))
    return None


def _hugging_face(path: Path) -> StoredModel:
    shape, files = hub_model.shape_in(path), hub_model.present_files(path)
    if not any(map(hub_model.is_pickle, files)):  # Those are checked where torch reads them.
        tensors = hub_model.choose_tensors(
            path, shape, [entry for file in files for entry in hub_model.safetensors_entries(file)]
        )
        if shape.enable_weight_tying and hub_model.begins_with_other_head(tensors):
            console.warn(f"{path} is declared tied, but its embedding and its head differ. Both are read.")
            shape = replace(shape, enable_weight_tying=False)
    return StoredModel(HUGGING_FACE, path, shape, hugging_face.context_of(read_json(path / "config.json")), str(path))


def _titan_oellm(path: Path) -> StoredModel:
    places = [parent / "config.toml" for parent in (path, *path.resolve().parents[:2])]
    if not (file := next((place for place in places if place.is_file()), None)):
        raise UserError(f"{path} does not say what model it holds. Copy its run's config.toml into it.")
    dump = read_toml(file)
    keys = dump.get("model", {})
    if keys.get("name") != "qwen3_custom" or keys.get("use_complex_rope"):
        raise UserError(f"{file}: of Titan-OELLM's models, only qwen3_custom without use_complex_rope can be read.")
    if keys.get("flavor") not in FLAVORS["qwen3_custom"]:
        raise UserError(f"{file}: model.flavor is {keys.get('flavor')}, which Titan-OELLM does not declare.")
    written = {}
    for name in keys.keys() & _TITAN_OELLM_KEYS:
        try:
            written[name] = KEYS[f"model.{name}"].convert(keys[name])
        except ValueError as error:
            raise UserError(f"{file}: model.{name} {error}") from None
    written = {name: value for name, value in written.items() if value is not None}
    if flavor_shape("qwen3_custom", keys["flavor"], **written).moe_enabled:
        written["moe_bias_rate"] = _TITAN_BIAS_RATE
    shape = flavor_shape("qwen3_custom", keys["flavor"], **written)
    tokenizer = keys.get("tokenizer_path") or keys.get("hf_assets_path") or ""
    length = dump.get("training", {}).get("seq_len", KEYS["training.seq_len"].default)
    return StoredModel(TITAN_OELLM, path, shape, length, tokenizer, _step_of(path))

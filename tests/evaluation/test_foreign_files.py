"""Somebody else's files run none of their code. Each file here would create a marker, and nothing more."""

import io
import json
import pickle
import pickletools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from oellm.data.store.cache import open_array
from oellm.data.text.inputs import find_inputs
from oellm.errors import UserError
from oellm.files import sha256_file, sha256_json, write_record
from oellm.plugin_loading import trust
from oellm.run.checkpoint_folder import DESCRIPTION, describe_file
from oellm.weights.dcp_files import DcpFiles
from tests.evaluation.support import here, here_json, refused, tokenize, write_lines
from tests.support.ranks import RankError, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Touches:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


@pytest.fixture
def marker(tmp_path):
    """The test fails if it exists at the end."""
    path = tmp_path / "marker"
    pickle.loads(pickle.dumps(Touches(path))).close()
    path.unlink()  # So an ordinary reader would have made it.
    yield path
    assert not path.exists()


@pytest.fixture
def their_run(trained, tmp_path):
    return shutil.copytree(trained(), tmp_path / "run")


def describe_again(step):
    """Whoever changes a checkpoint can mend its checksums too."""
    record = json.loads((step / DESCRIPTION).read_text())
    del record["sha256"], record["format_version"]
    record["files"] = {path.name: describe_file(path) for path in step.iterdir() if path.name != DESCRIPTION}
    write_record(step / DESCRIPTION, {**record, "sha256": sha256_json(record)})


def save_again(step, changes):
    files = DcpFiles(step)
    state = {name: torch.empty(entry.size) for name, entry in files.entries.items()}
    files.load(state, together=False)
    shutil.move(step / DESCRIPTION, step.parent)
    shutil.rmtree(step)
    dcp.save({**state, **changes}, checkpoint_id=step, no_dist=True)
    shutil.move(step.parent / DESCRIPTION, step)
    describe_again(step)


def readers(run, folder):
    questions = write_lines(folder / "questions.jsonl", [{"context": "a", "choices": ["b", "c"], "answer": 0}])
    return [
        ("generate", run, "--max-tokens=1"),
        ("export", run, "--output", folder / "model"),
        ("benchmarks", "run", run, "--multiple-choice", questions),
    ]


def test_a_checkpoints_index_names_only_torchs_records(their_run, marker, tiny_job, tmp_path):
    (their_run / "checkpoint/step-4/.metadata").write_bytes(pickle.dumps(Touches(marker)))
    describe_again(their_run / "checkpoint/step-4")
    for command in readers(their_run, tmp_path):
        assert "io.open, which no checkpoint needs" in refused(*command)
    for job in (tiny_job(), tiny_job({"checkpoint.initial_load_path": their_run}, "branch")):
        with pytest.raises(RankError, match="which no checkpoint needs"):
            train(job)


def test_an_optimisers_state_holds_plain_values_only(their_run, marker, tiny_job, tmp_path):
    save_again(their_run / "checkpoint/step-4", {"optimizer.state.norm.weight.extra": Touches(marker)})
    assert here_json("generate", their_run, "--max-tokens=1")["step"] == 4  # It reads the weights alone.
    with pytest.raises(RankError, match="holds an object where a tensor or a plain value belongs"):
        train(tiny_job(), ranks=2)


def test_plain_values_load_and_other_entries_are_never_opened(marker, tmp_path):
    dcp.save({"a": torch.ones(2, dtype=torch.bfloat16), "n": 7, "loader": Touches(marker)}, checkpoint_id=tmp_path)
    state = {"a": torch.zeros(2), "n": None}
    DcpFiles(tmp_path).load(state, together=False)
    assert (state["a"].tolist(), state["n"]) == ([1, 1], 7)
    for wanted in ({"loader": None}, {"loader": torch.zeros(2)}, {"n": torch.zeros(())}):
        with pytest.raises(UserError, match="holds an object"):
            DcpFiles(tmp_path).load(wanted, together=False)


@pytest.mark.parametrize(("file", "message"), [("__0_0.distcp", "holds an object"), ("../x", "outside the checkpoint")])
def test_the_place_of_a_tensor_holds_a_tensor(marker, tmp_path, file, message):
    dcp.save({"a": torch.ones(2)}, checkpoint_id=tmp_path)
    torch.save(Touches(marker), tmp_path / "__0_0.distcp")
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    (place,) = index.storage_data.values()
    place.relative_path, place.length = file, (tmp_path / "__0_0.distcp").stat().st_size
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UserError, match=message):
        DcpFiles(tmp_path).load({"a": torch.zeros(2)}, together=False)


def test_an_index_is_read_as_other_pythons_write_it(tmp_path):
    class ByName(pickle.Pickler):
        def reducer_override(self, value):
            is_member = isinstance(value, metadata._MEM_FORMAT_ENCODING)
            return (getattr, (type(value), value.name)) if is_member else NotImplemented

    dcp.save({"a": torch.ones(2)}, checkpoint_id=tmp_path)
    ByName(content := io.BytesIO(), protocol=3).dump(pickle.loads((tmp_path / ".metadata").read_bytes()))
    written = content.getvalue().replace(b"cpathlib\n", b"cpathlib._local\n")
    assert {"builtins getattr", "pathlib._local PosixPath"} <= {word for _, word, _ in pickletools.genops(written)}
    (tmp_path / ".metadata").write_bytes(written)
    assert DcpFiles(tmp_path).entries["a"].size == (2,)


def test_a_plug_in_in_a_run_folder_needs_the_users_word(tiny_job, tmp_path, monkeypatch):
    ran, file = tmp_path / "ran", tmp_path / "theirs.py"
    file.write_text(f"open({str(ran)!r}, 'w').close()\ndef build_model(model, job):\n    return model\n")
    run = train(tiny_job({"job.plugin": file, "training.steps": 1}))
    assert here_json("generate", run, "--max-tokens=1")["step"] == 1  # Its own author is not asked.

    (copy,) = run.glob("plugin/*/theirs.py")
    copy.write_text(copy.read_text() + "# Another version.\n")
    ran.unlink()
    consent = f"{trust.VARIABLE}={sha256_file(copy)}"
    monkeypatch.setenv(trust.VARIABLE, sha256_file(file))
    for command in [*readers(run, tmp_path), ("reproduce", run)]:
        assert str(copy) in (message := refused(*command)) and consent in message
    alone = shutil.copytree(run / "checkpoint/step-1", tmp_path / "far/away/step-1")
    shutil.copyfile(copy, file)
    assert consent in refused("generate", alone)
    assert not ran.exists()

    monkeypatch.setenv(*consent.split("="))
    assert here_json("generate", run, "--max-tokens=1")["step"] == 1 and ran.exists()

    record = json.loads((run / "provenance.json").read_text())
    (entry,) = record["allocations"]
    for change in ({"plugin": None}, {"settings": {**entry["settings"], "job": {"plugin": str(file)}}}):
        (run / "provenance.json").write_text(json.dumps({**record, "allocations": [{**entry, **change}]}))
        assert "and no copy of it" in refused("reproduce", run)


def test_another_users_mark_of_trust_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("os.getuid", lambda: tmp_path.stat().st_uid + 1)
    trust.remember("0" * 64)
    with pytest.raises(UserError, match="would run as you"):
        trust.require_trust(Path("theirs.py"), "0" * 64)


def test_a_hugging_face_model_is_read_as_data(trained, marker, tmp_path):
    theirs = tmp_path / "theirs"
    here("export", trained(), "--output", theirs)
    (theirs / "custom.py").write_text(f"open({str(marker)!r}, 'w')\n")
    template = "{{ lipsum.__globals__['__builtins__'].open('" + str(marker) + "', 'w') }}"
    classes = {"auto_map": {"AutoModelForCausalLM": "custom.Model", "AutoTokenizer": ["custom.Tokenizer", None]}}
    for name, more in {"config.json": classes, "tokenizer_config.json": {**classes, "chat_template": template}}.items():
        (theirs / name).write_text(json.dumps({**json.loads((theirs / name).read_text()), **more}))
    torch.save(Touches(marker), theirs / "pytorch_model.bin")
    for command in readers(theirs, tmp_path):
        here(*command)
    tokenize(tmp_path, ["text"], theirs)
    assert not [file for file in (tmp_path / "model").iterdir() if b"custom." in file.read_bytes()]
    (theirs / "model.safetensors").unlink()
    assert "holds more than tensors" in refused("generate", theirs)


def test_an_index_of_the_data_holds_no_objects(marker, tmp_path):
    np.save(tmp_path / "starts.npy", np.array([Touches(marker)]))
    with pytest.raises(UserError, match="is damaged"):
        open_array(tmp_path, "starts")


def test_a_datasets_script_is_not_run(marker, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_TRUST_REMOTE_CODE", True, raising=False)
    (folder := tmp_path / "corpus").mkdir()
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "corpus.py").write_text(f"open({str(marker)!r}, 'w')\n")
    with pytest.raises(UserError, match="cannot be opened as a Hugging Face dataset"):
        find_inputs([str(folder)], None, "file", None, None)

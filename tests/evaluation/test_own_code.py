"""Exports of models that no type of Transformers matches, loaded where oellm and TorchTitan cannot be imported."""

import json

import pytest
import torch

from oellm.errors import RunError
from oellm.weights import model_code
from tests.evaluation.support import TIED, here, here_json, model_of, refused
from tests.support.commands import ROOT, reference
from tests.support.ranks import train
from tests.training.cases import MOE

# It has a helper that is named like one of our files, a key that names a file, and every spelling of an import.
PLUGIN = """
import torch, attention as mine  # A comment stays.
import oellm.plugin
from oellm import plugin
from oellm.plugin import (
    key,
)
from attention import Scaled

KEYS = [key("factors", None, kind="str", path=True)]

def build_model(model, job):
    assert mine.Scaled is Scaled and oellm.plugin.Block is plugin.Block
    for block in model.layers.values():
        block.feed_forward = Scaled(model.shape.dim, float(open(job["plugin.factors"]).read()))
    return model
"""
HELPER = """
from oellm.plugin import FeedForward

class Scaled(FeedForward):
    def __init__(self, dim, factor):
        super().__init__(dim, dim)
        self.factor = factor

    def forward(self, x):
        return self.factor * super().forward(x)
"""
TRANSFORMERS = """
import json, os, sys
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", HF_MODULES_CACHE=sys.argv[2])
sys.modules.update(oellm=None, torchtitan=None)
import torch
from transformers import AutoModelForCausalLM

results = {}
for case, (folder, tokens, logits) in torch.load(sys.argv[1]).items():
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    def continued(prompts, **options):
        options = {"max_new_tokens": 9, "min_new_tokens": 9, "attention_mask": (prompts != 0).long(), **options}
        return model.generate(prompts, **options)[:, -9:].tolist()
    long, short = torch.tensor([list(b"the model")]), torch.tensor([list(b"reads")])
    padded = torch.cat([long, torch.nn.functional.pad(short, (4, 0))])
    passes = []
    with model.model.register_forward_pre_hook(lambda module, arguments: passes.append(arguments[0].shape[1])):
        greedy = continued(long)
    model.save_pretrained(folder + "-again")
    again = AutoModelForCausalLM.from_pretrained(folder + "-again", trust_remote_code=True, dtype=torch.bfloat16)
    output = model(tokens, labels=tokens)
    results[case] = {
        "difference": (output.logits - logits).abs().max().item(),
        "loss": output.loss.item(),
        "loss in bf16": again(tokens, labels=tokens).loss.item(),
        "greedy": greedy[0],
        "last pass": passes[-1],
        "padded": [continued(padded), greedy + continued(short)],
        "beams": [continued(long, num_beams=3, use_cache=cached) for cached in (True, False)],
    }
print(json.dumps(results))
"""
CASES = {
    "keys": {"model.name": "gpt_plus", "model.layer_types": ["sliding_attention"], "model.sliding_window": 5, **TIED},
    "routing bias": {**MOE, "model.moe_bias_rate": 0.1},
    "registered layer": {
        "job.plugin": ROOT / "examples/token_shift.py",
        "model.layer_types": ["token_shift", "full_attention"],
        "layer.token_shift.reach": 2,
    },
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("own-code")
    for name, text in {"idea.py": PLUGIN, "attention.py": HELPER, "factor.txt": "0.5"}.items():
        (folder / name).write_text(text)
    changed = {"job.plugin": folder / "idea.py", "plugin.factors": folder / "factor.txt"}
    runs = {case: trained(settings) for case, settings in {**CASES, "changed model": changed}.items()}
    tokens = torch.randint(1, 256, (2, 100), generator=torch.Generator().manual_seed(0))  # Longer than in training.
    cases, summaries = {}, {}
    for case, run in runs.items():
        summaries[case] = here_json("export", run, "--output", folder / case, "--max-file-mb=0.05")
        cases[case] = str(folder / case), tokens, model_of(run)(tokens).logits
    (folder / "factor.txt").unlink()
    torch.save(cases, folder / "cases.pt")
    return folder, runs, summaries, cases, reference(TRANSFORMERS, folder / "cases.pt", folder / "modules")


@pytest.mark.parametrize("case", [*CASES, "changed model"])
def test_transformers_computes_our_model_without_oellm(exports, case):
    _, _, summaries, cases, theirs = exports
    _, tokens, logits = cases[case]
    found = theirs[case]
    assert summaries[case]["architecture"] == "OellmForCausalLM" and summaries[case]["own_code"]
    assert found["difference"] < 1e-4
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).item()
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert found["loss in bf16"] == pytest.approx(loss, rel=0.02)
    assert found["padded"][0] == found["padded"][1]
    assert found["beams"][0] == found["beams"][1]
    assert found["last pass"] == (1 if case in ("keys", "routing bias") else 17)


@pytest.mark.parametrize("case", CASES)
def test_generate_gives_our_greedy_text(exports, case):
    _, runs, _, _, theirs = exports
    tokens = torch.tensor([[*b"the model", *theirs[case]["greedy"]]])
    logits = model_of(runs[case])(tokens).logits[0, 8:-1, :256]  # The EOS was ruled out.
    assert logits.argmax(dim=1).tolist() == theirs[case]["greedy"]


def test_the_code_is_a_copy_and_the_folder_names_no_path(exports):
    folder = exports[0] / "changed model"
    assert (folder / "attention.py").read_bytes() == (ROOT / "oellm/models/attention.py").read_bytes()
    assert "# A comment stays." in (folder / "plugin_main.py").read_text()
    assert [file.name for file in folder.iterdir() if bytes(exports[0].parent) in file.read_bytes()] == []
    assert json.loads((folder / "config.json").read_text())["job"]["plugin.factors"] == "factor.txt"
    assert "Name the run instead" in refused("generate", folder, "--prompt=the")


def test_a_faulty_export_is_noticed_and_leaves_nothing(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(model_code, "_settings_without_paths", lambda stored: {})  # The layer's option is lost.
    with pytest.raises(RunError, match="logits differ"):
        here("export", trained(CASES["registered layer"]), "--output", tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_plug_in_that_needs_the_rest_of_oellm_is_refused_by_its_line(tiny_job, tmp_path):
    (tmp_path / "idea.py").write_text("import os\nfrom oellm import files\ndef build_model(model, job): return model")
    run = train(tiny_job({"job.plugin": tmp_path / "idea.py", "training.steps": 1}))
    assert "idea.py, line 2: an exported model runs without oellm" in refused("export", run, "--output", tmp_path / "m")

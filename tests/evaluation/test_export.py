import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from packaging.version import Version
from safetensors.torch import load_file, save_file

from oellm.errors import RunError
from oellm.weights import export
from tests.evaluation.support import LLAMA3, TIED, here, here_json, model_of, refused, results, write_lines
from tests.support.commands import ROOT, oellm_json, reference
from tests.support.ranks import train
from tests.training.cases import MOE, degrees

CASES = {
    "dense": ({}, 1),
    "tied on two ranks": (TIED, 2),
    "experts on two ranks": ({**MOE, **degrees(expert=2)}, 2),
    "llama": ({"model.qk_norm": False, **TIED, **degrees(tensor=2)}, 2),
    "llama 3": (LLAMA3, 1),
}
TEXT = "the model reads tökéns"
TRANSFORMERS = """
import json, os, sys
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
import torch, transformers

results = {}
for case, (folder, tokens, logits) in torch.load(sys.argv[1]).items():
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(sys.argv[2], return_tensors="pt")
    results[case] = {
        "difference": (model(tokens).logits - logits).abs().max().item(),
        "complaints": sum(map(len, info.values())),
        "prompt": prompt.input_ids[0].tolist(),
        "greedy": model.generate(**prompt, max_new_tokens=9)[0].tolist(),
        "eos": [tokenizer.eos_token_id, model.generation_config.eos_token_id],
    }
    model.save_pretrained(folder + "-saved-by-them")
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory, trained):
    folder, cases = tmp_path_factory.mktemp("exports"), {}
    for case, (settings, ranks) in CASES.items():
        here("export", trained(settings, ranks), "--output", folder / case, "--max-file-mb", 0.05 if ranks > 1 else 1)
        tokens = torch.randint(257, (2, 600), generator=torch.Generator().manual_seed(0))
        cases[case] = str(folder / case), tokens, model_of(trained(settings, ranks))(tokens).logits
    torch.save(cases, folder / "cases.pt")
    return folder, cases, reference(TRANSFORMERS, folder / "cases.pt", TEXT)


@pytest.mark.parametrize("case", CASES)
def test_transformers_gives_our_logits_tokens_and_greedy_text(exports, trained, case):
    theirs = exports[2][case]
    assert theirs["difference"] < 1e-4
    assert (theirs["complaints"], theirs["eos"], theirs["prompt"]) == (0, [256, 256], list(TEXT.encode()))
    ours = here_json("generate", trained(*CASES[case]), "--prompt", TEXT, "--temperature=0", "--max-tokens=9")
    assert theirs["prompt"] + ours["samples"][0]["ids"] == [token for token in theirs["greedy"] if token != 256]


@pytest.mark.parametrize("case", CASES)
def test_what_transformers_saves_is_read_back(exports, case):
    folder, tokens, logits = exports[1][case]
    torch.testing.assert_close(model_of(f"{folder}-saved-by-them")(tokens).logits, logits, atol=1e-5, rtol=0)


def test_an_export_is_not_taken_for_one_of_mistrals(exports):
    """Transformers 4.57.6 trusts a large tokenizer only where config.json names a version up to 4.57.2, or from 5."""
    for case in CASES:
        config = json.loads((exports[0] / case / "config.json").read_text())
        assert Version(config["transformers_version"]) <= Version("4.57.2")


def test_files_are_split_and_a_tied_head_is_in_none(exports):
    folder = exports[0] / "tied on two ranks"
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) == 3 and "lm_head.weight" not in places
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    config = json.loads((exports[0] / "llama 3/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (5e5, "llama3")  # For Transformers 4.


def test_the_step_and_dtype_are_those_asked_for_and_the_card_names_no_path(trained, tmp_path):
    result = oellm_json("export", trained(), "--output", tmp_path / "a/model", "--dtype=bfloat16", "--step=2")
    assert (result["step"], result["parameters"]) == (2, 35_072)
    head = load_file(tmp_path / "a/model/model.safetensors")["lm_head.weight"]
    assert head.dtype == torch.bfloat16 and torch.equal(head, model_of(trained(), step=2).output.weight.bfloat16())
    card = (tmp_path / "a/model/README.md").read_text()
    assert "| Tokens | 768 |" in card and "Training loss" in card and "torch 2." in card
    assert str(tmp_path.parent) not in card


def test_a_plug_ins_model_is_scored_from_the_runs_copy(tiny_job, tmp_path):
    plugin = shutil.copy(ROOT / "examples/plugin.py", tmp_path / "plugin.py")
    words = write_lines(tmp_path / "words.jsonl", [{"text": "the model reads"}, {"text": "every token"}])
    run = train(tiny_job({"job.plugin": plugin, "training.steps": 2, "benchmarks.lambada_path": words}))
    plugin.unlink()
    expected = results(run, "benchmarks")[0][1]["lambada"]
    assert here_json("benchmarks", "run", run, "--lambada", words)["lambada"] == pytest.approx(expected, rel=1e-5)
    assert here("generate", run, "--prompt=the", "--max-tokens=3").startswith("the")


def test_a_faulty_export_is_noticed_and_leaves_nothing(trained, tmp_path, monkeypatch):
    right = export.as_theirs

    def with_flipped_keys(pairing, ours, shape):
        return right(pairing, {name: each.flip(0) if "wk" in name else each for name, each in ours.items()}, shape)

    monkeypatch.setattr(export, "as_theirs", with_flipped_keys)
    with pytest.raises(RunError, match="logits differ"):
        here("export", trained(), "--output", tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_mistakes_are_named(trained, tmp_path):
    run = shutil.copytree(trained(), tmp_path / "run")
    assert "not an empty folder" in refused("export", run, "--output", run)
    output = ("--output", tmp_path / "model")
    assert "no checkpoint of step 3. It has: 2, 4" in refused("export", run, "--step=3", *output)
    assert "holds no model" in refused("export", run / "tb", *output)
    assert "does not exist" in refused("export", tmp_path / "typo", *output)
    with next((run / "checkpoint/step-4").glob("*.distcp")).open("r+b") as file:
        file.seek(3000)
        file.write(b"rot")
    assert "does not have its checksum" in refused("export", run, *output)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gpt2"}, {}, 'model_type is "gpt2"'),
        ({"attention_bias": True}, {}, "q_proj.bias of size"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, 'type "longrope"'),
        ({"hidden_size": "wide"}, {}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 3}, {}, "no such tensor"),
        ({}, {"model.extra": torch.zeros(1)}, "model.extra, which has no place"),
        ({}, {"model.norm.weight": torch.zeros(32, dtype=torch.int8)}, "stored as I8"),
        ({}, None, "truncated"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(exports, tmp_path, config, tensors, message):
    folder = shutil.copytree(exports[0] / "dense", tmp_path / "model")
    file, source = folder / "model.safetensors", exports[0] / "dense/model.safetensors"
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **config}))
    if tensors is None:
        file.write_bytes(source.read_bytes()[:-5])
    else:
        save_file({**load_file(source), **tensors}, file)
    assert message in refused("generate", folder)


def test_sampling_follows_its_seed_and_its_limits(trained):
    def draw(*flags):
        result = here_json("generate", trained(), "--max-tokens=12", "--samples=3", *flags)
        return [sample["ids"] for sample in result["samples"]]

    assert draw("--seed=1") == draw("--seed=1") != draw("--seed=2")
    assert len(set(map(tuple, draw()))) == 3
    assert draw("--top-k=1") == draw("--top-p=1e-6") == draw("--temperature=0") != draw()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_tensor_without_a_place_stops_the_export_of_a_foreign_checkpoint(trained, tmp_path, byte_tokenizer):
    state = {**model_of(trained()).state_dict(), "layers.0.attention.wq.bias": torch.ones(32)}
    dcp.save(state, checkpoint_id=tmp_path / "step-1", no_dist=True)
    assert "Copy its run's config.toml" in refused("export", tmp_path / "step-1", "--output", tmp_path / "model")
    shutil.copy(trained() / "config.toml", tmp_path)
    message = refused("export", tmp_path / "step-1", "--output", tmp_path / "model")
    assert "wq.bias is [32] in the weights, and absent by its config.toml" in message

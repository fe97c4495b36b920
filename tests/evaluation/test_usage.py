"""A model is used as it was trained, and keeps what its parent had, however far away the parent is."""

import json
import shutil
import sys

import pytest
import torch

from oellm.errors import UserError
from oellm.files import sha256_json, write_record
from oellm.hub.transformers_process import run_with_transformers
from oellm.weights.stored import find_model
from tests.evaluation.support import here, here_json, refused, results, write_lines
from tests.support.commands import run
from tests.support.jobs import TINY, write_job
from tests.support.model_folders import EMBEDDING, HEAD, llama_weights, save, write_llama
from tests.support.ranks import plan_for, train
from tests.support.token_files import write_pair
from tests.support.tokenizer_folders import END, byte_level, change, listed, put, token, with_bos

EOS, BOS, TURN_END, THINK = 256, 257, 257, 258
TEXTS = [f"Note {number}: the ferry left at dawn" for number in range(20)]
BRIEF = {"training.seq_len": 16, "training.steps": 1, "training.local_batch_size": 2, "checkpoint.enable": True}
GENERATION = {"eos_token_id": [TURN_END, EOS], "do_sample": True, "temperature": 0.6, "top_k": 1}
LOAD = "checkpoint.initial_load_path"
DESCRIBE = """
import json, sys
sys.modules["torch"] = None
import transformers

results, names, chat = [], ("default", "tool_use"), [{"role": "user", "content": "<think>hi"}]
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    generation = transformers.GenerationConfig.from_pretrained(folder)
    results.append({
        "chats": [tokenizer.apply_chat_template(chat, chat_template=name).input_ids for name in names],
        "generation": [generation.eos_token_id, generation.do_sample, generation.temperature, generation.top_k],
        "context": transformers.AutoConfig.from_pretrained(folder).max_position_embeddings,
        "pad": tokenizer.pad_token_id,
    })
print(json.dumps(results))
"""


def token_files(folder, first=()):
    return write_pair(folder / "tokens", [[*first, *text.encode(), EOS] for text in TEXTS])


def chat_model(folder):
    """Its EOS ends a turn, and is not the token that ends the documents it goes on with."""
    added = listed(token(EOS, END), token(TURN_END, "<|im_end|>"), token(THINK, "<think>", special=False))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": added}
    write_llama(byte_level(folder, **settings), vocab_size=259, max_position_embeddings=96)
    put(folder / "chat_template.jinja", "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}")
    put(folder / "additional_chat_templates/tool_use.jinja", "TOOLS {{ messages[0].content }}")
    put(folder / "generation_config.json", GENERATION)
    return folder


def trained_from(folder, name, settings):
    return train(write_job(folder / f"{name}.toml", {"job.dump_folder": folder / name, **BRIEF, **settings}))


def as_first_release(run_folder, tokenizer):
    """It recorded no usage, and kept a copy of the tokenizer's JSON files."""
    file = run_folder / "checkpoint/step-1/checkpoint.json"
    record = json.loads(file.read_text())
    del record["sha256"], record["format_version"], record["identity"]["usage"]
    write_record(file, {**record, "sha256": sha256_json(record)})
    shutil.rmtree(run_folder / "tokenizer")
    shutil.copytree(tokenizer, run_folder / "tokenizer", ignore=shutil.ignore_patterns("*.jinja", "*.safetensors"))


def write_pages(folder):
    return write_lines(folder / "pages.jsonl", [{"page": " ".join(TEXTS[:5])}])


def scores(model, folder):
    words = write_lines(folder / "words.jsonl", [{"text": text} for text in TEXTS[:3]])
    found = here_json("benchmarks", "run", model, "--wikitext", write_pages(folder), "--lambada", words)
    return found["seq_len"], found["wikitext"]["bits_per_byte"], found["lambada"]["perplexity"]


def test_a_branch_of_a_branch_has_all_that_the_vanished_parent_had(tmp_path):
    original, data = chat_model(tmp_path / "original"), {"data.data_prefix": token_files(tmp_path)}
    parent = shutil.copytree(original, tmp_path / "parent")
    first = trained_from(tmp_path, "first", {**data, LOAD: parent, "optimizer.lr": 1e-12})
    shutil.rmtree(parent)
    scored = {"benchmarks.wikitext2_path": write_pages(tmp_path), "training.seq_len": 8}
    second = trained_from(tmp_path, "second", {**data, LOAD: first, **scored})
    shutil.rmtree(first)
    here("export", second, "--output", tmp_path / "export")
    here("export", tmp_path / "export", "--output", tmp_path / "again")

    put(tmp_path / "describe.py", DESCRIBE)
    folders = (original, tmp_path / "export", tmp_path / "again")
    before, *after = run_with_transformers(tmp_path / "describe.py", *folders, needed_for="This test")
    assert before["chats"][0] == [THINK, *b"hi", TURN_END] and before["context"] == 96
    assert after == [before, before]
    assert scores(second, tmp_path)[2] == pytest.approx(scores(original, tmp_path)[2], rel=1e-4)
    in_training = results(second, "benchmarks")[0][1]["wikitext2"]["bits_per_byte"]
    assert scores(second, tmp_path)[:2] == (96, pytest.approx(in_training, rel=1e-5))
    assert find_model(str(tmp_path / "again")).tokenizer().eos_id == EOS


def test_a_run_of_the_first_release_gets_what_its_parent_had(tmp_path):
    parent = write_llama(byte_level(tmp_path / "parent", specials=["<|im_end|>"]), 259, max_position_embeddings=96)
    put(parent / "generation_config.json", GENERATION)
    put(parent / "chat_template.jinja", "OWN")
    run_folder = trained_from(tmp_path, "run", {"data.data_prefix": token_files(tmp_path), LOAD: parent})
    # That release did not see this token, so its digest is of the vocabulary without it.
    change(parent / "tokenizer_config.json", added_tokens_decoder=listed(token(THINK, "<think>", special=False)))
    as_first_release(run_folder, parent)
    assert find_model(str(run_folder)).tokenizer().settings["chat_template"] == "OWN"
    shutil.rmtree(parent)
    here("export", run_folder, "--output", tmp_path / "export")
    exported = find_model(str(tmp_path / "export"))
    assert (exported.max_length, exported.tokenizer().id_of("<think>")) == (96, THINK)
    assert exported.usage(exported.tokenizer()).generation == {**GENERATION, "pad_token_id": EOS}


@pytest.mark.parametrize("first", [[], [BOS]])
def test_a_text_begins_as_the_training_documents_did(tmp_path, first):
    tokenizer = with_bos(tmp_path / "tokenizer")
    settings = {"data.data_prefix": token_files(tmp_path, first), "model.tokenizer_path": tokenizer}
    run_folder = trained_from(tmp_path, "run", {**TINY, **BRIEF, **settings})
    here("export", run_folder, "--output", tmp_path / "export")
    expected = scores(tmp_path / "export", tmp_path)
    for model in (tmp_path / "export", run_folder):
        found = find_model(str(model)).tokenizer()
        assert (list(found.leading_ids), found.bos_id) == (first, BOS if first else EOS)
    assert scores(run_folder, tmp_path) == pytest.approx(expected)
    as_first_release(run_folder, tokenizer)
    assert scores(run_folder, tmp_path) == pytest.approx(expected)


def test_generate_reads_special_tokens_and_has_the_models_stop_ids_and_settings(tmp_path):
    """The blocks do nothing, and the head leads from "a" and from the EOS to "b", and from there to a turn's end."""
    folder = chat_model(tmp_path / "model")
    weights = {name: torch.zeros_like(tensor) for name, tensor in llama_weights(259).items()}
    weights["model.norm.weight"] += 1
    for channel, (before, after) in enumerate([(ord("a"), ord("b")), (EOS, ord("b")), (ord("b"), TURN_END)]):
        weights[EMBEDDING][before, channel] = 1
        weights[HEAD][after, channel] = 0.01  # So slight a lead that only top_k = 1 always takes it.
    save(weights, folder / "model.safetensors")
    for prompt in ("a", END):
        assert here_json("generate", folder, "--prompt", prompt)["samples"][0]["ids"] == [ord("b")]
    assert here_json("generate", folder, "--prompt=a", "--top-k=200")["samples"][0]["ids"] != [ord("b")]


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    """Its tokenizer's original is gone."""
    folder = tmp_path_factory.mktemp("small")
    settings = {"data.data_prefix": token_files(folder), "model.tokenizer_path": byte_level(folder / "tokenizer")}
    run_folder = trained_from(folder, "run", {**TINY, **BRIEF, **settings})
    shutil.rmtree(folder / "tokenizer")
    return run_folder


def test_a_run_is_found_through_links_to_its_checkpoints(small_run, tmp_path):
    run_folder = shutil.copytree(small_run, tmp_path / "run")
    (run_folder / "checkpoint").rename(tmp_path / "big")
    (run_folder / "checkpoint").symlink_to(tmp_path / "big")
    (tmp_path / "best").symlink_to("run/checkpoint/step-1")
    for name in ("run", "run/checkpoint", "best"):
        stored = find_model(str(tmp_path / name))
        assert stored.run.path.resolve() == run_folder and stored.tokenizer().eos_id == EOS
    borrowed = shutil.copytree(tmp_path / "big/step-1", run_folder / "parent/step-1")
    assert find_model(str(borrowed)).run is None


def test_a_tokenizer_with_other_rules_is_not_the_runs(small_run, tmp_path):
    other = byte_level(tmp_path / "other", spec={"normalizer": {"type": "Lowercase"}})
    assert "is not the tokenizer of" in refused("generate", small_run, "--tokenizer", other)
    with pytest.raises(UserError, match="has another normalizer or pre-tokenizer than"):
        plan_for(small_run.with_suffix(".toml"), f"--model.tokenizer_path={other}", "--training.steps=2")


def test_an_export_removes_the_draft_of_one_that_was_killed(small_run, tmp_path):
    script = "import pathlib, sys; from oellm.files import aside; aside(pathlib.Path(sys.argv[1])).mkdir()"
    run([sys.executable, "-c", script, tmp_path / "model"])
    assert len(list(tmp_path.iterdir())) == 1
    here("export", small_run, "--output", tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

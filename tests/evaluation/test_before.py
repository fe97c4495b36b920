"""Scores from before a run trains, any model's loss on token files, and the losses of a step's sequences."""

import json

import pytest
import torch

from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from tests.evaluation.support import here, here_json, model_of, refused, results, tokenize, write_lines
from tests.support.jobs import losses
from tests.support.ranks import train
from tests.test_sides import on_login_node

MASKED = {"model.attn_mask_type": "block_causal"}


def test_a_run_from_trained_weights_is_scored_before_its_first_step_and_only_once(trained, unseen, tiny_job, tmp_path):
    words = write_lines(tmp_path / "words.jsonl", [{"text": "the model reads"}])
    scored = {"validation.data_prefix": unseen[1], "benchmarks.lambada_path": words, "training.steps": 2}
    job = tiny_job({**scored, **MASKED, "checkpoint.initial_load_path": trained(MASKED)})
    train(job, "--checkpoint.enable=false")  # It saves nothing, so the next one starts again.
    run = train(job, "--checkpoint.enable=true", ranks=2)
    validations = results(run, "validation")
    assert [step for step, _ in validations] == [step for step, _ in results(run, "benchmarks")] == [0, 2]

    (before,) = validations[0][1].values()
    (_, first_scores), _ = results(run, "benchmarks")
    alone = here_json("benchmarks", "run", trained(MASKED), "--tokens", unseen[1], "--lambada", words)
    for measure in ("loss", "bits_per_byte", "tokens"):
        assert alone["tokens"][measure] == pytest.approx(before[measure], rel=1e-5)
    assert alone["lambada"]["perplexity"] == pytest.approx(first_scores["lambada"]["perplexity"], rel=1e-4)


def test_the_loss_on_a_token_folder_is_the_cross_entropy_of_its_text(trained, unseen, tmp_path):
    texts, folder = unseen
    ids = torch.tensor([[token for text in texts for token in (*text.encode(), 256)]])
    expected = torch.nn.functional.cross_entropy(model_of(trained())(ids[:, :-1]).logits[0], ids[0, 1:]).item()
    here("export", trained(), "--output", tmp_path / "model")
    found = here_json("benchmarks", "run", tmp_path / "model", "--tokens", folder, "--seq-len=100000")["tokens"]
    assert (found["loss"], found["tokens"]) == (pytest.approx(expected, rel=1e-5), ids.numel() - 1)
    assert f"{found['tokens']} tokens: loss {found['loss']:.6g}" in here(
        "benchmarks", "run", trained(), "--tokens", folder, "--seq-len=600"
    )


def test_token_files_of_another_tokenizer_are_refused(trained, tmp_path):
    other = write_byte_tokenizer(tmp_path / "other")
    spec = json.loads((other / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(spec))
    folder = tokenize(tmp_path, ["abba"], other)
    assert "is not the model's tokenizer" in refused("benchmarks", "run", trained(), "--tokens", folder)


def test_the_sequences_of_a_runs_step_have_the_losses_that_make_its_logged_loss(trained):
    run = trained(MASKED)
    facts = here_json("data", "inspect", run, "--step=3")
    assert facts["losses_from"] == {"model": str(run / "checkpoint/step-2"), "step": 2}
    targets = [sum(label >= 0 for label in sequence["labels"]) for sequence in facts["rows"]]
    total = sum(sequence["loss"] * count for sequence, count in zip(facts["rows"], targets))
    assert total / sum(targets) == pytest.approx(losses(run)[2], rel=1e-5)
    assert f"loss {facts['rows'][0]['loss']:.4f}" in here("data", "inspect", run, "--step=3")
    assert "have trained on this batch" in here("data", "inspect", run, "--step=1")

    without_torch = on_login_node("data", "inspect", run, "--step=3", "--json")
    assert "need torch" in without_torch.stderr
    assert json.loads(without_torch.stdout)["rows"][0]["inputs"] == facts["rows"][0]["inputs"]

"""Which text a validation set holds, and that no run trains on it."""

import random
import shutil

import numpy as np
import pytest

from oellm.data.loading import copies
from oellm.data.loading.mixing import Cursor, Phase
from oellm.errors import UserError
from oellm.evaluation.validation_set import ValidationSequences
from tests.support.lineage import (
    FOLDERS,
    STRIDE,
    Lineage,
    all_tokens,
    branch_of,
    documents_of,
    save,
    scored,
    sources,
    split,
    trained,
)

each_kind = pytest.mark.parametrize("is_whole", [True, False])
WEB, CODE = {"data.chunks_dir": "web"}, {"data.chunks_dir": "code"}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lineage = Lineage(tmp_path)
    lineage.write("shuffled", random.Random(0).sample(FOLDERS["web"], len(FOLDERS["web"])), chunks=2)
    return lineage


def files(*paths):
    return {"validation.data_source": "offline", "validation.split_samples": 0, "validation.data_prefix": list(paths)}


def only_from(source, count):
    return {"validation.datasets": [{"data_source": "split", "split_samples": count, "source": source}]}


@pytest.mark.parametrize(
    ("settings", "folders"),
    [
        ({**sources(all="web math", math="math"), **only_from("all", 20)}, ["web", "math"]),
        ({**sources(all="web math", math="math"), **only_from("math", 20)}, ["web", "math"]),
        ({**sources(all="web math", math="math"), **split(20)}, ["web", "math"]),
        ({**sources(a="web", b="shuffled"), **only_from("a", 20)}, ["web"]),
        ({**sources(a="web shuffled"), **split(20)}, ["web"]),
    ],
)
@pytest.mark.parametrize("reads", [copies.SAMPLE_READS, 5])
def test_no_source_trains_on_what_any_holds_out(runs, monkeypatch, settings, folders, reads):
    monkeypatch.setattr(copies, "SAMPLE_READS", reads)
    plan = runs.plan("run", settings)
    everything = all_tokens(number for name in folders for number in FOLDERS[name])
    assert len(documents_of(scored(plan))) >= 18
    assert set(trained(plan, 250)) == everything - scored(plan)


@each_kind
@pytest.mark.parametrize(
    "later",
    [
        {**WEB, **split(25)},
        {**WEB, **split(4)},
        {**WEB, **split(10), "data.min_doc_len": 15},
        {"data.chunks_dir": ["math", "web"], **split(10)},
        {"data.chunks_dir": ["web", "math"], **split(40)},
        {"data.chunks_dir": "shuffled", **split(25)},
        {**WEB, **files("code")},
        {**sources(a="web", b="shuffled"), **split(15)},
    ],
)
def test_a_branch_scores_nothing_that_was_read_and_reads_nothing_that_was_held_out(runs, is_whole, later):
    parent = runs.plan("parent", WEB, split(10))
    read = save(parent, 12)
    branch = runs.plan("branch", later, branch_of("parent", is_whole))
    assert len(documents_of(scored(branch))) >= later["validation.split_samples"]
    assert documents_of(scored(branch)).isdisjoint(documents_of(read))
    assert (scored(parent) | scored(branch)).isdisjoint(trained(branch, 200))
    save(branch, 3)
    assert scored(runs.plan("branch", later)) == scored(branch)


def test_a_corpus_that_was_tokenized_anew_keeps_its_held_out_documents(runs, tmp_path):
    save(parent := runs.plan("parent", WEB, split(10)), 12)
    held_out = scored(parent)
    shutil.rmtree(tmp_path / "web")
    runs.write("web", [*FOLDERS["math"], *FOLDERS["web"]])
    branch = runs.plan("branch", WEB, split(10), branch_of("parent"))
    assert scored(branch) == held_out and held_out.isdisjoint(trained(branch, 200))
    with pytest.raises(UserError, match="only 10 are known not to be in"):
        runs.plan("branch", WEB, split(11), branch_of("parent"))


@each_kind
def test_a_branch_cannot_hold_out_what_any_ancestor_has_read(runs, is_whole):
    save(runs.plan("first", WEB), 60)
    save(runs.plan("second", CODE, branch_of("first", is_whole)), 2)
    for folder in ("web", "shuffled"):
        with pytest.raises(UserError, match=r"holds out 5 documents .* only 0"):
            runs.plan("third", {"data.chunks_dir": folder}, split(5), branch_of("second", is_whole))
        with pytest.raises(UserError, match="trained on earlier"):
            runs.plan("third", CODE, files(folder), branch_of("second", is_whole))
    assert runs.plan("third", CODE, files("math"), branch_of("second", is_whole)).validation_sets


def test_an_ancestor_whose_checkpoint_has_no_readings_counts_too(runs):
    for name, settings in (("first", WEB), ("second", {**CODE, **branch_of("first", is_whole=False)})):
        plan = runs.plan(name, settings)
        cursor = Cursor(60, 240, Phase(0, {"train": 1}, {}))
        save(plan, 60, {key: plan.identity[key] for key in ("tokenizer", "sources")}, cursor)
    with pytest.raises(UserError, match="trained on earlier"):
        runs.plan("third", CODE, files("shuffled"), branch_of("second"))


def test_a_branch_whose_parents_data_is_gone_is_an_ordinary_job(runs, tmp_path):
    save(runs.plan("parent", WEB, split(10)), 60)
    shutil.rmtree(tmp_path / "web")
    branch = runs.plan("branch", CODE, split(10), branch_of("parent", is_whole=False))
    assert scored(branch) == scored(runs.plan("fresh", CODE, split(10))) and not branch.warnings
    with pytest.raises(UserError, match="trained on earlier"):
        runs.plan("branch", CODE, files("shuffled"), branch_of("parent"))


def test_files_that_are_largely_training_data_are_refused(runs):
    runs.write("half", [*FOLDERS["web"][:40], *FOLDERS["code"][:40]])
    runs.write("few", [*FOLDERS["web"][:3], *FOLDERS["code"]])
    for folder in ("shuffled", "half"):
        with pytest.raises(UserError, match="is largely training data"):
            runs.plan("run", WEB, files(folder))
    save(runs.plan("run", WEB, files("few")), 2)
    with pytest.raises(UserError, match="is largely training data"):
        runs.plan("branch", CODE, files("few"), branch_of("run"))
    with pytest.raises(UserError, match="is largely training data"):
        runs.plan("run", sources(train="web", new="code"), files("few"))


def test_naming_a_set_turns_validation_on_unless_the_job_says_otherwise(runs):
    for named in (split(5), files("math"), only_from("train", 5)):
        plan = runs.plan("run", WEB, named)
        assert plan.validation_sets and plan.job["validation.enable"] and not plan.warnings
        assert not runs.plan("run", WEB, named, {"validation.enable": False}).validation_sets
    wired = {"job.custom_config_module": "titan_oellm.configs.oellm_job_config", "model.name": "qwen3_custom"}
    assert not runs.plan("wired", WEB, files("math"), wired).validation_sets
    save(runs.plan("run", WEB), 2)
    assert runs.plan("branch", WEB, files("math"), branch_of("run")).validation_sets


@pytest.mark.parametrize("mode", ["concatenated", "document"])
@pytest.mark.parametrize("limit", [{"validation.max_eval_samples": 12}, {"validation.steps": 3}])
@pytest.mark.parametrize("kind", ["sources", "folders", "chunks"])
def test_a_limit_is_shared_out_whatever_comes_first(runs, mode, limit, kind):
    runs.write("both", [*FOLDERS["math"], *FOLDERS["code"]], chunks=2)
    orders = {
        "sources": [{**sources(a="math", b="code"), **split(30)}, {**sources(a="code", b="math"), **split(30)}],
        "folders": [{**WEB, **files("math", "code")}, {**WEB, **files("code", "math")}],
        "chunks": [{**WEB, **files("both")}],
    }
    plans = [runs.plan("run", order, limit, {"validation.eval_mode": mode}) for order in orders[kind]]
    assert scored(plans[0]) == scored(plans[-1])
    numbers = documents_of(scored(plans[0]))
    assert min(len(numbers & set(FOLDERS[name])) for name in ("math", "code")) >= len(numbers) / 4
    assert (
        ValidationSequences(plans[0].validation_sets[0], 16, False).count
        if "validation.steps" in limit
        else len(numbers)
    ) == 12


def test_a_limit_takes_the_first_documents_of_a_single_text_and_must_reach_every_source(runs):
    limit = {"validation.max_eval_samples": 2}
    assert scored(runs.plan("run", WEB, files("math"), limit)) == all_tokens(FOLDERS["math"][:2])
    with pytest.raises(UserError, match="too low to score each of the 3 sources"):
        runs.plan("run", sources(a="web", b="math", c="code"), split(5), limit)


def test_steps_score_the_same_text_with_any_batch_and_number_of_ranks(runs):
    settings = {**WEB, **files("math"), "validation.steps": 3}
    save(first := runs.plan("run", settings), 2)
    for name, kind in (("run", {}), ("branch", branch_of("run", is_whole=False))):
        assert scored(runs.plan(name, settings, kind, {"training.global_batch_size": 8})) == scored(first)
    one, four = (runs.plan("open", settings, {"training.global_batch_size": None}, ranks=n) for n in (1, 4))
    assert scored(one) == scored(four)
    chosen = runs.plan("chosen", settings, {"training.global_batch_size": 8, "validation.sequences_per_step": 4})
    assert scored(chosen) == scored(first)


def test_a_run_notices_that_its_validation_files_have_changed(runs):
    save(runs.plan("run", WEB, files("math")), 2)
    runs.write("math", FOLDERS["math"][1:])
    with pytest.raises(UserError, match="holds other tokens than"):
        runs.plan("run", WEB, files("math"))
    assert scored(runs.plan("run", WEB, files("code"))) == all_tokens(FOLDERS["code"])


def test_the_tokens_before_a_sequence_are_those_of_its_document(runs):
    sequences = ValidationSequences(runs.plan("run", WEB, files("math")).validation_sets[0], 16, False)
    firsts, before = sequences.read(0, sequences.count).inputs[:, 0], sequences.read_before(0, sequences.count + 1, 3)
    is_text = firsts > 256
    expected = firsts[is_text, None] + np.arange(-3, 0)
    expected[expected // STRIDE != firsts[is_text, None] // STRIDE] = -1
    assert np.array_equal(before[:-1][is_text], expected) and (before[-1] == -1).all()


def test_inherited_sets_fit_the_data_that_a_branch_names(runs):
    save(parent := runs.plan("parent", sources(a="web", b="math"), only_from("a", 50)), 2)
    assert scored(runs.plan("renamed", WEB, branch_of("parent"))) == scored(parent)
    other = runs.plan("other", CODE, branch_of("parent"))
    assert not other.validation_sets and "That set is left out" in other.warnings[0]
    save(runs.plan("large", WEB, split(50)), 2)
    small = runs.plan("small", CODE, branch_of("large", is_whole=False))
    assert len(documents_of(scored(small))) == 6 and "too many" in small.warnings[0]

"""`benchmarks run` against lm-evaluation-harness, and `benchmarks prepare`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import Table, parquet
from safetensors.torch import save_file

from oellm.config.flavors import flavor_shape
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import UserError
from oellm.evaluation import prepare
from oellm.evaluation.scorer import Request
from oellm.evaluation.standalone import open_model, scorer_of
from oellm.evaluation.tasks import PUBLISHED, Question, Task
from oellm.weights.hugging_face import config_of
from oellm.weights.pairings import their_sizes
from oellm.weights.stored import find_model
from tests.evaluation.support import SMOL, here, here_json, refused, write_lines
from tests.support.commands import reference, refusal

SEQ_LEN = 24
LONG = "The tide came in over the flats, and the boats that had lain on their sides all morning rose one by one. " * 2
PAGE = (
    " = Harbour = \n The town 's harbour ( built 1 @,@ 200 years ago ) is 3 @.@ 5 m deep ; it is well @-@ known . \n"
    " = = Trade = = \n Sailors ' tales say \" never \" , or ' seldom ' ! At 5 ° N , [ sic ] why ? One : { two } \n"
    " = = = Fish = = = \n = = = = Cod = = = = \n Naïve café . \n"
)
# Rows in the columns of each published dataset.
ROWS = {
    "wikitext2": [{"page": PAGE}, {"page": " = Short = \n"}, {"page": LONG}],
    "lambada": [{"text": text} for text in (f"{LONG}and so unquestionably", "one two one two", "a line\nbreak  here")],
    "hellaswag": [
        {
            "activity_label": "Home",
            "ctx_a": f"[header] How to fix a tap [title] {context}",
            "ctx_b": "then YOU",
            "endings": ["turn it off. [step] Wait.", " sing [substeps] a song", "run", "open the valve slowly"],
            "label": str(number),
        }
        for number, context in enumerate(("Close the valve.", LONG, "Look."))
    ],
    "arc_easy": [
        {"question": question, "choices": {"text": ["ice", "hot steam", "1"], "label": list(labels)}, "answerKey": key}
        for question, labels, key in (("What is cold?", "ABC", "A"), ("What rises? ", "123", "2"), (LONG, "ABC", "C"))
    ],
    "piqa": [
        {"goal": f"Open {n} jars", "sol1": "Twist the lid.", "sol2": "Shout" * n, "label": n % 2} for n in range(1, 7)
    ],
}
OWN = [
    {"context": context, "choices": ["Paris", "the open sea", "été"], "answer": number % 3}
    for number, context in enumerate(("The capital is", "Ends in spaces  ", "Line\n", LONG))
]
OWN += [{"context": context, "choices": list("ABCD"), "answer": 1} for context in ("Which?\nAnswer:", LONG)]
THEIR_NAMES = {"acc": "accuracy", "acc_norm": "accuracy_norm"}
HARNESS = """
import json, os, sys
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
import datasets, lm_eval
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

FILES = {"wikitext2": "wikitext/wikitext", "lambada": "lambada/lambada_openai", "hellaswag": "hellaswag/hellaswag",
         "arc_easy": "arc/arc_easy", "piqa": "piqa/piqa"}
OWN = {"output_type": "multiple_choice", "test_split": "test", "doc_to_text": "context", "doc_to_choice": "choices",
       "doc_to_target": "answer"}

def task(name, rows):
    config = load_yaml(f"{lm_eval.__path__[0]}/tasks/{FILES[name]}.yaml") if name in FILES else OWN
    splits = datasets.DatasetDict(dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_list(rows)))
    return ConfigurableTask(config={**config, "task": name, "num_fewshot": 0, "custom_dataset": lambda **_: splits})

results = {}
for folder in sys.argv[3:]:
    model = HFLM(folder, max_length=int(sys.argv[2]), batch_size=4, device="cpu", dtype="float32")
    tasks = {name: task(name, rows) for name, rows in json.load(open(sys.argv[1])).items()}
    found = evaluate(model, tasks, bootstrap_iters=2)
    items = {name: [{key: s.get(key) for key in ("filtered_resps", "acc", "acc_norm")} for s in samples]
             for name, samples in found["samples"].items()}
    results[folder] = {"scores": found["results"], "items": items}
print(json.dumps(results))
"""


def random_model(folder, adds_bos):
    """Tiny, but with a real tokenizer, whose tokens straddle the border of context and ending."""
    folder.mkdir()
    source, generator = find_tokenizer(SMOL, download=True).file, torch.Generator().manual_seed(0)
    spec = json.loads(source.read_text())
    if adds_bos:
        parts = [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": parts,
            "special_tokens": special,
        }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    settings |= {"bos_token": "<|im_start|>"} if adds_bos else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    sizes = {"dim": 16, "head_dim": 8, "hidden_dim": 16, "vocab_size": 49152, "enable_weight_tying": True}
    shape = flavor_shape("qwen3_custom", "debugmodel", **sizes)
    (folder / "config.json").write_text(json.dumps(config_of(shape, 64, "float32")))
    tensors = {name: torch.randn(size, generator=generator) / 2 for name, size in their_sizes(shape).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """`prepare`, on files in place of the hub's."""
    folder = tmp_path_factory.mktemp("prepared")
    files = {PUBLISHED[name][1:]: folder / f"{name}.parquet" for name in ROWS}
    for rows, file in zip(ROWS.values(), files.values()):
        parquet.write_table(Table.from_pylist(rows), file)
    files[PUBLISHED["lambada"][1:]] = write_lines(folder / "lambada_test.jsonl", ROWS["lambada"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "download", lambda *source: [files[source]])
        result = here_json("benchmarks", "prepare", *ROWS, "--output", folder / "benchmarks")
    assert result["items"] == {name: len(rows) for name, rows in ROWS.items()}
    return folder / "benchmarks"


@pytest.fixture(scope="module")
def both(tmp_path_factory, prepared):
    folder, compared = tmp_path_factory.mktemp("harness"), {}
    models = {adds_bos: random_model(folder / f"bos-{adds_bos}", adds_bos) for adds_bos in (False, True)}
    (folder / "rows.json").write_text(json.dumps({**ROWS, "own": OWN}))
    theirs = reference(HARNESS, folder / "rows.json", SEQ_LEN, *models.values())
    for adds_bos, model in models.items():
        files = ["--folder", prepared, "--multiple-choice", write_lines(folder / "own.jsonl", OWN)]
        scores = here_json("benchmarks", "run", model, *files, "--seq-len", SEQ_LEN, "--items", model / "items.jsonl")
        items = [json.loads(line) for line in (model / "items.jsonl").read_text().splitlines()]
        compared[adds_bos] = scores, items, theirs[str(model)]
    return compared


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("name", [*ROWS, "own"])
def test_every_item_and_score_is_that_of_the_harness(both, name, adds_bos):
    scores, items, theirs = both[adds_bos]
    for ours, their in zip([item for item in items if item["benchmark"] == name], theirs["items"][name], strict=True):
        expected = [answer[0] if isinstance(answer, list) else answer for answer in their["filtered_resps"]]
        assert ours.get("log_likelihoods", [ours.get("log_likelihood")]) == pytest.approx(expected, rel=1e-5)
        assert (ours.get("correct"), ours.get("correct_norm")) == (their["acc"], their["acc_norm"])
    measures = {key.removesuffix(",none"): value for key, value in theirs["scores"][name].items() if "," in key}
    for measure in [key for key in measures if "stderr" not in key]:
        assert scores[name][THEIR_NAMES.get(measure, measure)] == pytest.approx(measures[measure], rel=1e-4)
        if measure in THEIR_NAMES:
            assert scores[name][f"{THEIR_NAMES[measure]}_stderr"] == pytest.approx(measures[f"{measure}_stderr"])


@pytest.mark.thorough
def test_smollm2_has_its_published_scores(public_data):
    files = ["--lambada", public_data / "lambada_test.jsonl", "--wikitext", public_data / "wikitext_two_articles.jsonl"]
    scores = here_json("benchmarks", "run", SMOL, *files, "--limit=200", "--seq-len=512", "--device=cpu")
    expected = {"word_perplexity": 30.4277, "byte_perplexity": 1.93990, "bits_per_byte": 0.955985}
    assert {key: scores["wikitext"][key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert [scores["lambada"][key] for key in ("accuracy", "perplexity")] == pytest.approx([0.44, 18.3664], rel=1e-3)


def test_a_word_that_the_model_gives_greedily_is_correct(trained, tmp_path):
    prompts = ["the model reads", "every token", "it"]
    flags = ("--temperature=0", "--max-tokens=1")
    texts = [
        f"{p} " + here_json("generate", trained(), f"--prompt={p} ", *flags)["samples"][0]["text"] for p in prompts
    ]
    model_says_space = [
        here_json("generate", trained(), "--prompt", p, *flags)["samples"][0]["text"] == " " for p in prompts
    ]
    file = write_lines(tmp_path / "words.jsonl", [{"text": text} for text in (*texts, "the model Q")])
    found = here_json("benchmarks", "run", trained(), "--lambada", file)["lambada"]
    assert 0 < found["accuracy"] == sum(model_says_space) / 4


@pytest.mark.parametrize("batch_tokens", [12, 1000])
def test_requests_score_in_a_batch_as_they_do_alone(trained, batch_tokens):
    scorer = scorer_of(open_model(find_model(str(trained())), 600, torch.device("cpu"), "float32"))
    texts = [(b"the mod", b"ei", 1), (b"ever", b"xyz", 1), (b"t", b"ho", 1), (b"it re", b"a", 1), (b"the m", b"oi", 2)]
    requests = [Request(np.array([*start, end]), scored) for start, ends, scored in texts for end in ends]
    requests = requests[::2] + requests[1::2]
    alone = np.concatenate([scorer.likelihoods([request], 1) for request in requests])
    assert scorer.likelihoods(requests, batch_tokens) == pytest.approx(alone, rel=1e-5)
    assert 0 < alone[:, 1].sum() < 10


def test_all_checkpoints_are_scored_in_order_with_units(trained, prepared):
    first, second = here_json(
        "benchmarks", "run", trained(), "--folder", prepared, "--tasks=wikitext2", "--all-checkpoints"
    )
    assert (first["step"], second["step"], first["seq_len"]) == (2, 4, 32)
    assert first["wikitext2"]["bits_per_byte"] != second["wikitext2"]["bits_per_byte"]
    table = here("benchmarks", "run", trained() / "checkpoint/step-2", "--wikitext", prepared / "wikitext2.jsonl")
    assert f"{first['wikitext2']['bits_per_byte']:.6g} ± " in table and "bits per UTF-8 byte" in table


def test_raw_wikitext_is_cut_into_the_published_articles(public_data):
    articles = Task("raw", "wikitext", public_data / "wiki.test.raw").items()
    published = Task("two", "wikitext", public_data / "wikitext_two_articles.jsonl").items()
    assert articles[:2] == published and len(articles) == 62


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    text = '\r\n{"context": "é\u2028", "choices": ["a", "b"], "answer": 1.0, "id": 7}\r\n\r\n'
    (tmp_path / "exam.jsonl").write_bytes(text.encode(encoding))
    assert Task("exam", "multiple_choice", tmp_path / "exam.jsonl").items() == [Question("é\u2028", ["a", "b"], 1)]


@pytest.mark.parametrize(
    ("protocol", "line", "message"),
    [
        ("multiple_choice", '{"context": "a", "choices": ["a", "b"], "answer": 2}', "line 2: answer must be .* 0 to 1"),
        ("multiple_choice", '{"context": "a", "choices": ["a", 3], "answer": 0}', "each choice must be a text"),
        ("multiple_choice", '{"question": "a", "choices": ["a", "b"], "answer": 0}', "the key context is missing"),
        ("lambada", '{"text": "alone"}', "must end in a space and a word"),
        ("lambada", '{"text": "a \\ud800"}', "surrogates"),
        ("wikitext", '{"page": "cut', "line 2: this is not JSON"),
        ("wikitext", "", "is empty"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, protocol, line, message):
    (tmp_path / "file").write_text(f"\n{line}\n")
    with pytest.raises(UserError, match=message):
        Task("name", protocol, tmp_path / "file").items()


def test_mistakes_are_named(trained, prepared, tmp_path):
    run = ("benchmarks", "run", trained())
    assert "holds no benchmark" in refused(*run, "--folder", tmp_path)
    assert "prepare arc_challenge" in refused(*run, "--folder", prepared, "--tasks=arc_challenge")
    assert "must have 1 to 4" in refused(*run, "--folder", prepared, "--tasks=piqa", "--seq-len=4")
    own = shutil.copy(prepared / "piqa.jsonl", tmp_path)
    assert "both be reported as piqa" in refused(*run, "--folder", prepared, "--multiple-choice", own)
    assert "exists" in refused(*run, "--multiple-choice", own, "--items", own) and Path(own).stat().st_size


def test_prepare_without_a_network_keeps_what_it_has_and_says_so(prepared, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "benchmarks")
    message = refusal("benchmarks", "prepare", "piqa", "arc_challenge", "--output", folder, env={"HF_HUB_OFFLINE": 1})
    assert "piqa: 6 items" in message and "The hub did not give allenai/ai2_arc" in message
    assert len(list(folder.iterdir())) == len(ROWS)

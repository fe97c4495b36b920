"""The ids are those of the reference tokenizers, and special tokens come only from us."""

import json
import random

import pytest

from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import UserError
from tests.support.commands import reference
from tests.support.corpora import MULTILINGUAL, jsonl, some_texts
from tests.support.token_files import read_documents

PUBLISHED = {  # The token type, the BOS and the EOS.
    "openai-community/gpt2": ("uint16", 50256, 50256),
    "HuggingFaceTB/SmolLM2-135M": ("uint16", 0, 0),
    "FacebookAI/xlm-roberta-base": ("int32", 0, 2),
}
SPELLED = ["one <|endoftext|> two", "<|endoftext|>", "<s>one</s> two </s>", "<|im_start|> <pad> <unk> <mask>"]

ENCODE = """
import json, pathlib, sys
sys.modules["torch"] = None
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(pathlib.Path(sys.argv[1]).parent)
texts = [json.loads(line)["text"] for line in open(sys.argv[2], "rb")]
print(json.dumps(tokenizer(texts, add_special_tokens=False).input_ids))
"""


def mixed_texts():
    generator, characters = random.Random(0), "".join(MULTILINGUAL)
    scrambled = ["x" + "".join(generator.choices(characters, k=80)) for _ in range(300)]
    return [*MULTILINGUAL, *some_texts(100), *scrambled]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_give_the_reference_ids(tmp_path, tokenize, name):
    (dtype, bos, eos), texts, source = PUBLISHED[name], mixed_texts(), tmp_path / "a.jsonl"
    source.write_bytes(jsonl([*texts, *SPELLED]))
    manifest = json.loads(tokenize(source, "--bos", "--json", tokenizer=name).stdout)
    file, documents = find_tokenizer(name).file, read_documents(tmp_path / "out")
    expected = reference(ENCODE, file, source)
    assert documents[: len(texts)] == [[bos, *ids, eos] for ids in expected[: len(texts)]]
    assert manifest["dtype"] == dtype and (max(map(max, documents)) > 65535) == (dtype == "int32")

    special = {token["id"] for token in json.loads(file.read_bytes())["added_tokens"] if token["special"]}
    assert any(special & set(ids) for ids in expected[len(texts) :])
    assert not any(special & set(document[1:-1]) for document in documents[len(texts) :])


def changed_tokenizer(folder, change):
    file = write_byte_tokenizer(folder) / "tokenizer.json"
    spec = json.loads(file.read_text())
    change(spec)
    file.write_text(json.dumps(spec))
    return folder


def added(spec, token_id, content, special):
    spec["added_tokens"].append({**spec["added_tokens"][0], "id": token_id, "content": content, "special": special})


@pytest.mark.parametrize(("highest", "dtype"), [(65535, "uint16"), (65536, "int32")])
def test_the_token_type_holds_the_highest_added_id(tmp_path, tokenize, highest, dtype):
    def widen(spec):
        spec["model"]["vocab"].update({f"filler{number}": number for number in range(257, highest)})
        added(spec, highest, "<think>", special=False)

    (tmp_path / "a.txt").write_text("a<think>")
    result = tokenize(tmp_path / "a.txt", "--json", tokenizer=changed_tokenizer(tmp_path / "wide", widen))
    assert json.loads(result.stdout)["dtype"] == dtype
    assert read_documents(tmp_path / "out") == [[97, highest, 256]]


def test_the_tokenizers_own_markers_padding_and_truncation_stay_out(tmp_path, tokenize):
    def decorate(spec):
        marker, text = {"SpecialToken": {"id": "E", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [marker, text, marker],
            "pair": [text],
            "special_tokens": {"E": {"id": "E", "ids": [256], "tokens": ["<|endoftext|>"]}},
        }
        spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        spec["padding"] = {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "a",
        }

    (tmp_path / "a.txt").write_text("abcd")
    tokenize(tmp_path / "a.txt", tokenizer=changed_tokenizer(tmp_path / "decorated", decorate))
    assert read_documents(tmp_path / "out") == [[*b"abcd", 256]]


@pytest.mark.parametrize("route", ["merges", "ignore_merges", "not flagged"])
def test_no_route_leads_from_text_to_the_eos(tmp_path, tokenize, route):
    def open_route(spec):
        spec["model"]["vocab"]["ab"] = 257
        added(spec, 257, "ab", special=route != "not flagged")
        spec["model"].update({"merges": {"merges": ["a b"]}, "ignore_merges": {"ignore_merges": True}}.get(route, {}))

    (tmp_path / "a.txt").write_text("ab")
    tokenize(tmp_path / "a.txt", "--eos-token", "ab", tokenizer=changed_tokenizer(tmp_path / "t", open_route))
    assert read_documents(tmp_path / "out") == [[97, 98, 257]]


def test_a_vocabulary_with_merges_is_the_same_tokenizer(tmp_path, tokenize):
    whole, pair = find_tokenizer("openai-community/gpt2", download=True), tmp_path / "pair"
    pair.mkdir()
    for name in ("vocab.json", "merges.txt", "config.json"):
        (pair / name).write_bytes((whole.file.parent / name).read_bytes().replace(b"\n", b" \r\n"))
    assert find_tokenizer(str(pair)).digest == whole.digest
    (tmp_path / "a.txt").write_text("Hello world")
    tokenize(tmp_path / "a.txt", tokenizer=pair)
    assert read_documents(tmp_path / "out") == [[15496, 995, 50256]]


def test_an_eos_is_never_guessed(tmp_path, tokenize):
    folder = write_byte_tokenizer(tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (tmp_path / "a.txt").write_text("a")
    assert "--eos-token TEXT or --eos-id N" in tokenize(tmp_path / "a.txt", tokenizer=folder, code=2).stderr


def test_what_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"neither tokenizer\.json nor"):
        find_tokenizer(str(tmp_path))
    with pytest.raises(UserError, match="is not a folder"):
        find_tokenizer(str(tmp_path / "typo"))
    (tmp_path / "tokenizer.json").write_text('{"model": {}}')
    with pytest.raises(UserError, match="no readable vocabulary"):
        find_tokenizer(str(tmp_path))

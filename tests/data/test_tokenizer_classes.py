"""A folder gives the ids that Transformers gives, whichever class it names and wherever it lists its tokens."""

import pytest

from oellm.data.text.codec import Encoder
from oellm.data.tokenizer import reading as tokenizer_reading
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import UserError
from oellm.hub.transformers_process import run_with_transformers
from tests.support.corpora import MULTILINGUAL
from tests.support.tokenizer_folders import END, adding, as_pair, byte_level, listed, llama_style, put, token

MERGES = (". Ċ", "1 2", "Ġ 1", "Ġ Ġ", "' S", "Ã ©", "a b")
TEXTS = ["a.\nb", "12  123", " a a", "IT'S é e\u0301 AB", "a<think> a<think>a", "<tool>  ", *MULTILINGUAL]
FIRST_FREE = 257 + len(MERGES)
EOS, THINK = token(256, END), token(FIRST_FREE, "<think>", special=False)
LOWER_CASE = {"normalizer": {"type": "Lowercase"}}
WITH_BOS = {"post_processor": adding(END, 256)}


def merged(spec=None, model_type=None, files=None, pair=False, **settings):
    def write(folder):
        byte_level(folder, MERGES, spec=spec, **settings)
        for name, content in {
            **({"config.json": {"model_type": model_type}} if model_type else {}),
            **(files or {}),
        }.items():
            put(folder / name, content)
        return as_pair(folder) if pair else folder

    return write


def llama(**settings):
    return lambda folder: llama_style(folder, **settings)


WITHOUT_TRANSFORMERS = {
    "generic": merged(LOWER_CASE, tokenizer_class="PreTrainedTokenizerFast", add_prefix_space=True),
    "a llama without a class": merged(LOWER_CASE, "llama"),
    "a qwen3 without a class": merged(LOWER_CASE, "qwen3"),
    "a qwen3 of the generic class": merged(LOWER_CASE, "qwen3", tokenizer_class="TokenizersBackend"),
    "a qwen2 of another class": merged(LOWER_CASE, "qwen2", tokenizer_class="GPT2Tokenizer"),
    "a smollm3 without a class": merged(LOWER_CASE, "smollm3"),
    "an olmo2 of another class": merged(LOWER_CASE, "olmo2", tokenizer_class="GPT2Tokenizer"),
    "an olmo3 of another class": merged(LOWER_CASE, "olmo3", tokenizer_class="GPT2Tokenizer"),
    "gpt2 over other rules": merged(LOWER_CASE, "llama", tokenizer_class="GPT2TokenizerFast"),
    "gpt2 with a prefix space": merged(tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "gpt2 with a bos": merged(WITH_BOS, tokenizer_class="GPT2Tokenizer"),
    "neox": merged(WITH_BOS, tokenizer_class="GPTNeoXTokenizer"),
    "qwen2 from a pair": merged(pair=True, tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=listed(EOS, THINK)),
    "a pair that adds a bos": merged(pair=True, tokenizer_class="GPT2Tokenizer", add_bos_token=True),
    "a flag that the file overrules": merged(bos_token=END, add_bos_token=True, tokenizer_class="TokenizersBackend"),
    "a byte-level llama": merged(LOWER_CASE, "llama", tokenizer_class="LlamaTokenizerFast"),
    "added in the config": merged(model_type="llama", added_tokens_decoder=listed(EOS, THINK)),
    "added in the older file": merged(
        model_type="gpt2", pair=True, files={"added_tokens.json": {"<tool>": FIRST_FREE + 1, "<think>": FIRST_FREE}}
    ),
    "an eos in the older file": merged(
        model_type="llama",
        files={"added_tokens.json": {"</s>": FIRST_FREE}, "special_tokens_map.json": {"eos_token": "</s>"}},
    ),
    "llama": llama(
        tokenizer_class="LlamaTokenizer",
        added_tokens_decoder=listed(
            token(0, "<unk>"), token(1, "<s>"), token(2, "</s>"), token(262, "<think>", special=False)
        ),
    ),
    "legacy llama": llama(
        tokenizer_class="LlamaTokenizer",
        legacy=True,
        added_tokens_decoder=listed(
            token(0, "<unk>"), token(1, "<s>"), token(2, "</s>"), token(262, "<think>", special=False)
        ),
    ),
    "llama without a prefix space": llama(tokenizer_class="LlamaTokenizer", add_prefix_space=False),
    "llama as written": llama(tokenizer_class="PreTrainedTokenizerFast"),
}
THROUGH_TRANSFORMERS = {
    "another class": merged(LOWER_CASE, tokenizer_class="RobertaTokenizer", bos_token=END, cls_token=END),
    "a gap in the ids": merged(model_type="llama", added_tokens_decoder=listed(EOS, {**THINK, "id": 300})),
}
PUBLISHED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")

REFERENCE = """
import json, pathlib, sys
sys.modules["torch"] = None
import sentencepiece, transformers

root = pathlib.Path(sys.argv[1])
texts = json.loads((root / "texts.json").read_text())
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(texts), model_prefix=root / "trained", model_type="bpe", vocab_size=600, byte_fallback=True,
    hard_vocab_limit=False, normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
)
(root / "folders/sentencepiece/tokenizer.model").write_bytes((root / "trained.model").read_bytes())
results = {"trained.model": sentencepiece.SentencePieceProcessor(str(root / "trained.model")).encode(texts)}
for folder in (root / "folders").iterdir():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, add_special_tokens=False).input_ids
    leading = tokenizer(texts[0]).input_ids
    results[folder.name] = [ids, leading[: leading.index(ids[0][0])], tokenizer.eos_token_id]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    for name, write in {**WITHOUT_TRANSFORMERS, **THROUGH_TRANSFORMERS}.items():
        write(root / "folders" / name)
    for name in PUBLISHED:
        (root / "folders" / name.split("/")[1]).symlink_to(find_tokenizer(name, download=True).file.parent)
    put(
        root / "folders/sentencepiece/tokenizer_config.json",
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
    )
    put(root / "texts.json", TEXTS)
    put(root / "script.py", REFERENCE)
    return root / "folders", run_with_transformers(root / "script.py", root, needed_for="This test")


def ours(path):
    tokenizer = find_tokenizer(str(path))
    return [[ids.tolist() for ids in Encoder(tokenizer).encode(TEXTS)], list(tokenizer.leading_ids), tokenizer.eos_id]


def remove_transformers(monkeypatch):
    monkeypatch.setattr(tokenizer_reading, "has_transformers", lambda: False)
    monkeypatch.setattr("oellm.hub.transformers_process.has_transformers", lambda: False)


@pytest.mark.parametrize("name", [*WITHOUT_TRANSFORMERS, *(name.split("/")[1] for name in PUBLISHED)])
def test_the_common_classes_need_no_transformers(theirs, name, monkeypatch):
    remove_transformers(monkeypatch)
    assert ours(theirs[0] / name) == theirs[1][name]


@pytest.mark.parametrize("name", [*THROUGH_TRANSFORMERS, "sentencepiece"])
def test_transformers_is_asked_once_about_any_other(theirs, name, monkeypatch):
    assert ours(theirs[0] / name) == theirs[1][name]
    remove_transformers(monkeypatch)
    assert ours(theirs[0] / name) == theirs[1][name]


def test_a_bare_sentencepiece_model_gives_its_own_ids(theirs):
    ids, _, eos_id = ours(theirs[0].parent / "trained.model")
    assert (ids, eos_id) == (theirs[1]["trained.model"], 2)


def test_a_truncated_sentencepiece_model_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02")  # Its first piece alone.
    with pytest.raises(UserError, match=r"SentencePiece model .* is truncated"):
        find_tokenizer(str(tmp_path))


def test_a_login_node_can_plan_with_any_class_but_not_encode(theirs, tmp_path, monkeypatch):
    remove_transformers(monkeypatch)
    tokenizer = find_tokenizer(str(theirs[0] / "another class"))
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (FIRST_FREE, 256)
    assert tokenizer.with_rules_of({**tokenizer.record(), "meaning_digest": "what Transformers found"})
    with pytest.raises(UserError, match="needs Transformers, which this Python lacks"):
        Encoder(tokenizer)


def test_a_class_that_is_the_folders_own_code_is_read_from_its_file(tmp_path, monkeypatch):
    remove_transformers(monkeypatch)
    own_code = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    tokenizer = find_tokenizer(str(merged(LOWER_CASE, "own_model", **own_code)(tmp_path)))
    assert next(Encoder(tokenizer).encode(["X"])).tolist() == [ord("x")]

"""Bits per byte divide by the size of the text, however a tokenizer spells it."""

import math

import numpy as np
import pytest

from oellm.data.loading.dataset import open_source
from oellm.data.store.corpus import open_corpus
from oellm.data.text.codec import Encoder
from oellm.data.tokenizer.text_bytes import TextBytes
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.evaluation.scorer import Scorer
from oellm.evaluation.validation import validate
from oellm.evaluation.validation_set import ValidationSequences, ValidationSet
from tests.support.token_files import write_pair
from tests.support.tokenizer_folders import MARK, byte_level, llama_style, put, token

# "▂" and "€" begin with the bytes of the space mark.
TEXTS = ["a ferry left", "no 12: a  tökén", "▂ € 日本 a", "a<think>a <think>", "x"] * 3
WORDS = ["a ferry", "ferrya a", "a"]
THINK = {"added_tokens": [token(0, "<unk>"), token(1, "<s>"), token(2, "</s>"), token(262, "<think>", special=False)]}


def word_pieces(folder):
    vocab = {piece: number for number, piece in enumerate(["[UNK]", "[SEP]", "a", "fer", "##ry", "##a"])}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "vocab": vocab}
    spec = {"version": "1.0", "added_tokens": [token(1, "[SEP]")], "pre_tokenizer": {"type": "Whitespace"}}
    put(folder / "tokenizer.json", {**spec, "model": {**model, "max_input_chars_per_word": 100}})
    put(folder / "tokenizer_config.json", {"eos_token": "[SEP]"})
    return folder


TOKENIZERS = {
    "bytes": (byte_level, TEXTS),
    "prefix space": (lambda folder: byte_level(folder, tokenizer_class="GPT2Tokenizer", add_prefix_space=True), TEXTS),
    "a piece for the mark": (lambda folder: llama_style(folder, spec=THINK), TEXTS),
    "no piece for the mark": (lambda folder: llama_style(folder, pieces=("a", "b", "c"), spec=THINK), TEXTS),
    "metaspace": (lambda folder: llama_style(folder, spec=THINK, tokenizer_class="LlamaTokenizer"), TEXTS),
    "no mark before the text": (
        lambda folder: llama_style(folder, pieces=[MARK], tokenizer_class="LlamaTokenizer", add_prefix_space=False),
        TEXTS,
    ),
    "word pieces": (word_pieces, WORDS),
}


@pytest.mark.parametrize("seq_len", [2, 7])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_divisor_is_the_utf8_size_of_the_text(tmp_path, name, seq_len):
    write, texts = TOKENIZERS[name]
    tokenizer = find_tokenizer(str(write(tmp_path / "tokenizer")))
    encoded = [ids.tolist() for ids in Encoder(tokenizer).encode(texts)]
    documents = [[*tokenizer.leading_ids, *ids, tokenizer.eos_id] for ids in encoded]
    unscored = [tokenizer.eos_id]  # A set's first token is never predicted.
    corpus = open_corpus([str(write_pair(tmp_path / "a", [unscored, *documents]))])
    source = open_source(corpus, seq_len, tokenizer.eos_id)
    found = ValidationSet("set", [source], False, False, None, None, batch_size=3, takes_first=True)
    one_bit_each = Scorer(lambda inputs, labels, positions: np.tile([math.log(2), 1, 0.5], (*labels.shape, 1)))
    text_bytes = TextBytes(tokenizer, tokenizer.vocab_size, [tokenizer.eos_id, *tokenizer.leading_ids])
    metrics = validate(ValidationSequences(found, seq_len, mask_eot_loss=True), 3, one_bit_each, text_bytes)
    assert metrics["bits_per_byte"] == pytest.approx(sum(map(len, encoded)) / len("".join(texts).encode()))

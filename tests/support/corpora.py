"""Texts to tokenize, documents to load, and the conditions of a cluster's file systems."""

import dataclasses
import json
import random
import shlex
import subprocess
import time

import pytest

from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.data.loading.mixing import Cursor, Timeline
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.planning.data.agreement import FRESH
from oellm.planning.data.opening import open_dataset
from tests.support.commands import OELLM, environment, run
from tests.support.jobs import write_job

EOS = 256
MULTILINGUAL = [
    "The quick brown fox didn't jump; it's 1,234.56 km away.",
    "Größere Straßenbahnhaltestellen überqueren Äcker – „wirklich“?",
    "Où est l'été ? Ça coûte 12,50 € à Noël.",
    "Съешь же ещё этих мягких французских булок.",
    "Η γλώσσα είναι το σπίτι της σκέψης.",
    "吾輩は猫である。名前はまだ無い。ｶﾀｶﾅ ＡＢＣ",
    "今天天气很好，我们去公园散步。",
    "다람쥐 헌 쳇바퀴에 타고파",
    "مرحبا بالعالم، كيف حالك؟ שלום עולם",
    "नमस्ते दुनिया, क्षत्रिय ज्ञान। สวัสดีชาวโลก",
    "Zażółć gęślą jaźń. Árvíztűrő tükörfúrógép. İstanbul'da ılık.",
    "e\u0301 a\u0308\u0323 \u1e69 ﬁ 👩\u200d👩\u200d👧 🇪🇺 𝔘𝔫𝔦 \u00a0\u2028\u2029\u200b\u0085",
    "def f(x):\n\treturn x  # two  spaces   three\r\n\n\n    pass ",
]


def some_texts(count, seed=0, longest=6):
    generator = random.Random(seed)
    return [f"{n} " + " ".join(generator.choices(MULTILINGUAL, k=generator.randint(1, longest))) for n in range(count)]


def jsonl(texts, key="text", ensure_ascii=False):
    return "".join(json.dumps({key: text}, ensure_ascii=ensure_ascii) + "\n" for text in texts).encode()


def numbered_documents(lengths, first=1000):
    """No token occurs twice, so each tells where it came from. None is the EOS."""
    documents = []
    for length in lengths:
        documents.append(list(range(first, first + length)))
        first += length
    return documents


def dataset_of(folder, tokenizer, settings, vocab_size=2**31):
    job = load_job(write_job(folder / "data.toml", settings))
    # These tests tell tokens apart by their ids, so the tokenizer claims to have them all.
    tokenizer = dataclasses.replace(find_tokenizer(str(tokenizer)), vocab_size=vocab_size)
    return open_dataset(job, tokenizer, vocab_size, FRESH, [])


def loader_of(dataset, sequences, start=None, rank=0, ranks=1):
    return Loader(dataset, Timeline(start or Cursor(), dataset.mix, sequences), rank, ranks)


def tokens_of(batch):
    """Each sequence's `seq_len + 1` tokens, less the padding."""
    pairs = zip(batch.inputs.tolist(), batch.labels.tolist())
    return [[inputs[0], *(label for label in labels if label >= 0)] for inputs, labels in pairs]


def with_mounts(script, **options):
    """Runs shell commands that may mount. Their mounts end with them."""
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if run(["sh", "-c", shlex.join([*isolated, "mount -t tmpfs none /tmp"])], code=None).returncode:
        pytest.skip("this system gives no mount namespaces to its users")
    return run([*isolated, script], **options)


def shell_words(*arguments):
    return shlex.join(map(str, [*OELLM, *arguments]))


def kill_when(condition, *arguments, signal=9):
    """Start oellm, and signal it, but not its workers, as soon as `condition()` holds. Returns its stderr."""
    command = list(map(str, [*OELLM, *arguments]))
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        while not condition():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.001)
        process.send_signal(signal)
        errors = process.stderr.read()  # Ends when the workers have gone too.
    assert process.returncode != 0
    return errors

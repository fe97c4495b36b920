"""Published checkpoints give Transformers' loss on real text. One that the hub does not give is skipped."""

import json

import pytest
import torch

from oellm.hub.download import HubError
from oellm.weights.hub_model import hub_folder
from tests.evaluation.support import SMOL, model_of
from tests.support.commands import reference

REFERENCE = """
import json, os, sys
os.environ["USE_HUB_KERNELS"] = "0"
import torch, transformers

folder, text = sys.argv[1], json.loads(sys.argv[2])
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
with torch.no_grad():
    print(json.dumps({"tokens": tokens[0].tolist(), "loss": model(tokens, labels=tokens).loss.item()}))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("name", [SMOL, "Qwen/Qwen2.5-0.5B", "allenai/OLMo-2-0425-1B"])
def test_a_published_model_has_the_loss_that_transformers_gives_it(name, public_data):
    try:
        folder = hub_folder(name, download=True)
    except HubError as error:
        pytest.skip(str(error))
    text = (public_data / "wiki.test.raw").read_text()[:500]
    theirs = reference(REFERENCE, folder, json.dumps(text))
    tokens = torch.tensor(theirs["tokens"])
    logits = model_of(folder)(tokens[None]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).item()
    assert loss == pytest.approx(theirs["loss"], abs=1e-4)
    assert loss < 5  # A random model has more than 10.

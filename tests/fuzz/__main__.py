import json
import os
import sys
import tempfile
from pathlib import Path

from tests.fuzz.harness import cap_memory, fuzz
from tests.fuzz.parsers import PARSERS

rounds, seed, *names = sys.argv[1:]
cap_memory()
outcomes = {}
for name in names or PARSERS:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(HOME=folder, OELLM_HOME=folder, OELLM_CACHE_DIR=folder, HF_HUB_OFFLINE="1")
        make_input, parse, share = PARSERS[name](Path(folder))
        outcomes[name] = fuzz(make_input, parse, int(int(rounds) * share), int(seed))
        os.chdir("/")
print(json.dumps(outcomes, indent=1))

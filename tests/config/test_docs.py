import re
import runpy

import pytest
import tomli

from oellm.config.foreign.keys import FOREIGN_KEYS
from oellm.config.load import load_job
from oellm.config.schema import KEYS
from tests.support.commands import ROOT

PAGES = [
    ROOT / "docs" / f"{name}.md"
    for name in ("job-file", "titan-oellm", "training", "models", "extending", "evaluation")
]


def test_the_generated_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/job_file_doc.py"))["rendered_files"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `python scripts/job_file_doc.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_load_and_keys_that_are_named_exist(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for example in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "job.toml").write_text(example)
        assert set(tomli.loads(example)) <= set(load_job(tmp_path / "job.toml").tables())
    sections = "|".join({name.split(".")[0] for name in KEYS})
    named = set(re.findall(rf"(?:`|--)((?:{sections})\.\w+)(?=[`= ])", text))
    assert (
        named
        and named - {*KEYS, *FOREIGN_KEYS, "checkpoint.json", "metrics.jsonl", "model.layers", "model.output"} == set()
    )

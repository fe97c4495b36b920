import pytest

from tests.support.commands import oellm


@pytest.fixture(autouse=True)
def own_workspace(tmp_path, monkeypatch):
    """No test sees the developer's own settings, images or submissions."""
    monkeypatch.setenv("OELLM_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("CLUSTER", "CONTAINER", "DATASET", "TOKENIZER", "CONFIG", "NPROC", "SCRATCH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dry_run(tiny_job):
    def call(cluster, *options, settings=None, **more):
        job = tiny_job({"training.global_batch_size": None, **(settings or {})})
        return oellm("submit", job, "--cluster", cluster, "--dry-run", *options, **more)

    return call

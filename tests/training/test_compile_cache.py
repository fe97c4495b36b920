import os

import torch
import torch.distributed as dist

from oellm.training.compile_cache import KEPT_JOBS, CompileCache, CompileSettings
from tests.support.ranks import on_ranks


def cache_for(gpu=0, stage=0, job=0):
    return CompileCache(CompileSettings(True, {"job": job}, None), "H100", torch.device("cuda", gpu), stage)


def save_and_load(folder, places):
    """Each rank saves its own number as its code. Returns what it would start from after a restart."""
    os.environ["OELLM_CACHE_DIR"] = str(folder)
    dist.init_process_group("gloo")
    loaded = []
    torch.compiler.save_cache_artifacts = lambda: (bytes([dist.get_rank()]), None)
    torch.compiler.load_cache_artifacts = loaded.extend
    cache = cache_for(*places[dist.get_rank()])
    cache.save()
    dist.barrier()
    cache.load()
    return loaded


def test_each_gpu_of_a_node_and_each_stage_has_its_own_code(tmp_path):
    gpus_and_stages = [(0, 0), (1, 0), (1, 0), (1, 1)]
    assert on_ranks(4, save_and_load, tmp_path, gpus_and_stages) == [[0], [1], [1], [3]]


def test_all_files_of_the_newest_jobs_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path))
    (tmp_path / "compiled").mkdir(mode=0o700)
    old_files = [cache_for(gpu, job=job).path for job in range(1, KEPT_JOBS + 1) for gpu in (0, 1)]
    for age, path in enumerate(old_files):
        path.touch()
        os.utime(path, (1000 - age, 1000 - age))
    on_ranks(1, save_and_load, tmp_path, [(0, 0)])
    assert set((tmp_path / "compiled").iterdir()) == {cache_for().path, *old_files[:-2]}


def test_compiled_code_that_others_could_write_is_not_loaded(tmp_path, monkeypatch):
    on_ranks(1, save_and_load, tmp_path, [(0, 0)])
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path))
    loaded = []
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.extend)
    cache = cache_for()
    cache.load()
    cache.path.parent.chmod(0o770)
    cache.load()
    cache.path.parent.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: cache.path.stat().st_uid + 1)
    cache.load()
    assert loaded == [0]

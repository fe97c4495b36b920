"""Build and shard large models as one of many ranks would: `python -m tests.training.measure_scale`.

The weights are on the meta device and the process group is a fake one, so this shows what the host spends.
"""

import resource
import tempfile
import time
from pathlib import Path

from oellm.config.load import load_job
from oellm.config.model_shape import resolve_shape
from oellm.models import torch_free
from oellm.planning.choices import for_device
from oellm.planning.degrees import check_split, resolve_degrees
from tests.support.jobs import write_job
from tests.support.ranks import on_ranks
from tests.training.cases import PLAIN, degrees

CASES = {"Qwen3-8B": {}, "Qwen3-32B": degrees(tensor=4), "Qwen3-235B-A22B": degrees(expert=8)}


def build(flavor, ranks):
    """Seconds, MiB of host memory gained, and this rank's share of the parameters over an even share."""
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from oellm.models.decoder import Decoder
    from oellm.optim.optimizers import Optimizers
    from oellm.optim.settings import OptimizerSettings
    from oellm.parallel.model import parallelize
    from oellm.parallel.replicas import Replicas
    from oellm.parallel.shards import local
    from oellm.parallel.titan import cpu
    from oellm.training.parts import build_meshes, parallel_settings

    with tempfile.TemporaryDirectory() as folder:
        job = load_job(write_job(Path(folder) / "job.toml", {"model.flavor": flavor, **CASES[flavor]}))
    job = for_device(job, on_gpus=False).with_values({**PLAIN, "activation_checkpoint.selective_ac_option": "2"})
    shape, split = resolve_shape(job, 151936).shape, resolve_degrees(job, ranks)
    check_split(job, shape, split)
    cpu.use_cpu()
    began, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=ranks)
    meshes = build_meshes(split)
    with torch.device("meta"):
        model = Decoder(shape, 4096)
    described = model.describe()
    settings = OptimizerSettings.of(job)
    parallelize(model, meshes, parallel_settings(job, with_fsdp=True), torch.device("cpu"))
    parameters = Optimizers([model], described, settings, torch.float32, Replicas()).parameters
    assert all(local(parameter).is_meta for parameter in parameters.values())
    share = (
        sum(local(parameter).numel() for parameter in parameters.values())
        * ranks
        / torch_free.describe(shape).parameter_count
    )
    return time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, share


def main():
    from tests.training import measure_scale  # A forked rank cannot find functions of `__main__`.

    print("| Model | Split | Ranks | CPU seconds | Host MiB | Share of the weights |\n|---|---|--:|--:|--:|--:|")
    for flavor, split in CASES.items():
        name = ", ".join(["FSDP", *(f"{key.split('.')[1].split('_')[0]} {value}" for key, value in split.items())])
        for ranks in (256, 512, 1024):
            ((seconds, mib, share),) = on_ranks(1, measure_scale.build, flavor, ranks)
            print(f"| {flavor} | {name} | {ranks:,} | {seconds:.1f} | {mib:.0f} | {share:.3f} / ranks |", flush=True)


if __name__ == "__main__":
    main()

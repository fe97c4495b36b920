"""The training benchmark's job inside the CPU image, against the same job outside."""

import shutil
import sys

from oellm.cluster.image.apptainer import working_options
from oellm.cluster.image.build import build_image
from oellm.cluster.sites.profile import LOCAL, load_profile
from oellm.diagnostics import synthetic
from oellm.diagnostics.gpu_check import benchmark
from oellm.diagnostics.trial import run_trial
from oellm.run.folder import RunFolder
from tests.speed.measure import Result


def run(scratch):
    if not (program := shutil.which("apptainer")):
        yield Result("inside the image", "not measured: Apptainer is not on the PATH")
        return
    image = build_image(load_profile(LOCAL), scratch)
    settings = {**benchmark.ON_CPU.job, "model.enable_weight_tying": True, "training.local_batch_size": 8}
    job = synthetic.write_job(scratch / "job", {**settings, "training.steps": 10, "checkpoint.enable": False})

    def rates(*oellm):
        folder = RunFolder(scratch / "run")
        shutil.rmtree(folder.path, ignore_errors=True)
        command = [*oellm, "train", str(job), f"--job.dump_folder={folder.path}"]
        return run_trial(command, folder, {"OMP_NUM_THREADS": "1"}).speeds

    container = [program, "run", *working_options(program, image), f"--bind={scratch}", str(image)]
    turns = [(max(rates(*container)), max(rates(sys.executable, "-m", "oellm"))) for _ in range(3)]
    inside, outside = map(max, zip(*turns))  # On a shared machine, only the fastest step is steady within 2%.
    ours = f"{inside:,.0f} tokens/s ({inside / outside - 1:+.1%})"
    yield Result("inside the image", ours, f"{outside:,.0f} outside", "within 2%", inside >= 0.98 * outside)

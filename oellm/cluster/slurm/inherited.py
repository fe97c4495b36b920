"""The variables that a new job must not inherit. sbatch obeys some over the script, and passes all on to srun."""

from __future__ import annotations

import os
import re

from oellm.cluster.slurm.sbatch_options import Options

# sbatch reads --some-option from SBATCH_SOME_OPTION, but for these.
_SBATCH_NAMES = {
    "--time": "TIMELIMIT",
    "--array": "ARRAY_INX",
    "--mem": "MEM_PER_NODE",
    "--switches": "REQ_SWITCH",
}
# Within each of these two groups, one option excludes the others.
_MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_CORES = ("--cpus-per-task", "--cpus-per-gpu")
# oellm decides these for every job, whether or not the script has a line for them.
_ALWAYS_OURS = (
    *("--array", "--error", "--wait", "--requeue", "--no-requeue"),
    *("--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket", "--ntasks-per-gpu", "--tres-per-task"),
)
# The shape of a job or a step, which srun would take for a request.
_A_SHAPE = re.compile(r"(SLURM|SRUN)_(N?TASKS|NPROCS|NNODES|CPUS|GPUS|GRES|MEM_PER|TRES|JOB|STEP|ARRAY|RESTART|NODE).*")
# All that a job or its launcher sets for its own nodes.
OF_A_JOB = re.compile(
    r"(SLURMD?|SRUN|PMIX?)_.*|MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|((APPTAINER|SINGULARITY)ENV_)?(CUDA|ROCR)_VISIBLE_DEVICES|OMP_NUM_THREADS|TMPDIR"
)
REACH_THE_CONTROLLER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_FOR_BUILDS = ("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR")  # A job unpacks its image on its node's own disk.
_OF_ANOTHER_STEP = (
    "SRUN_.*|PMIX?_.*"
    "|SLURM_(NTASKS|NPROCS|GPUS|GRES|TRES|MEM_|CPU_BIND|CPUS_PER_GPU|STEP|JOB_GPUS|DISTRIBUTION|EXACT).*"
)
# For a wrapper that was given to sbatch by hand. Slurm overwrites only the variables that it has a value for.
FORGET_AN_OUTER_JOB = [
    "# Submitted inside a job, this one inherits variables that srun would take for requests. It needs none of them.",
    '[ -z "${SLURM_JOB_GPUS:-}${SLURM_STEP_GPUS:-}" ] || unset {CUDA,ROCR}_VISIBLE_DEVICES GPU_DEVICE_ORDINAL',
    f"for name in $(compgen -e | grep -xE '{_OF_ANOTHER_STEP}'); do unset \"$name\"; done",
    "cores=$(scontrol show job \"$SLURM_JOB_ID\" | grep -oP ' CPUs/Task=\\K[0-9]+')",
    '[ "${cores:-${SLURM_CPUS_PER_TASK:-}}" = "${SLURM_CPUS_PER_TASK:-}" ] || unset SLURM_CPUS_PER_TASK',
]


def variables_to_hide(options: Options, refused: list[str]) -> list[str]:
    """List the variables that sbatch must not see, so that a job with `options` runs as if from a fresh login."""
    settled = {*options, *refused, *_ALWAYS_OURS}
    for rivals in (_MEMORY, _CORES):
        if options.keys() & set(rivals):
            settled.update(rivals)
    hidden = [f"SBATCH_{_SBATCH_NAMES.get(name, name[2:].upper().replace('-', '_'))}" for name in settled]
    is_inside_a_job = "SLURM_JOB_ID" in os.environ or "SLURM_JOBID" in os.environ
    pattern = OF_A_JOB if is_inside_a_job else _A_SHAPE
    left_over = [name for name in os.environ if pattern.fullmatch(name) and name not in REACH_THE_CONTROLLER]
    return [*hidden, *_FOR_BUILDS, *left_over]

"""From a job file to queued jobs: check it, freeze it, write its batch script and hand that to Slurm."""

"""Many runs of one job: sweeps over a grid of settings."""

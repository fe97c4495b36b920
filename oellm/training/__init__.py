"""Planning, launching and running a job, and the run folder that it leaves."""

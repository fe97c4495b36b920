"""Planning, launching and running a job."""

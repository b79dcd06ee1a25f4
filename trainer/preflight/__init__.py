"""Before a run: writing a first job file, and checking a job against its data."""

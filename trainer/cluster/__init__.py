"""The Ray shell round a job: its actors and the cluster that they run on."""

"""From a config to a run's folder: checks, the runner, resuming, selection and scoring."""

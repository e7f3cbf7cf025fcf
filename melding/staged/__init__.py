"""The staged sampler: fit each sub-model alone, then join the fits."""

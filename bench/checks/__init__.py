"""The checks of `bench/accuracy.py`. Each takes an `AccuracyRun` and returns a `Row`."""

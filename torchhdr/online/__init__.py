"""Learning from streams: debiased SGD, stochastic Newton, patterns, and expert aggregation."""

"""The Sample Minmax Predictor (SMP): its solver, heads and calibrator; and leverage scores."""

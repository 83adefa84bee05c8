"""Sinkhorn divergences: the choice of solver, and the solvers."""

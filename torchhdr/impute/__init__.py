"""Filling missing values, and making them for experiments."""

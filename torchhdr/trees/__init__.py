"""Forests as flat arrays, and the networks made from them."""

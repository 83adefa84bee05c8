"""Tree models grown on arrays. Each gives a ``Forest``, or a ``Cascade`` of them.

The functions share these arguments, which the estimators check:

- ``x``: ``(n_rows, n_features)`` in float64, with NaN for missing.
- ``y``: ``(n_rows, n_outputs)``.
- ``weight``: ``(n_rows,)``, all above 0; or None for equal weights.
- ``n_trees``, ``depth``: how many trees there are, and the limit on each.
- ``seed``: the same one gives the same trees, on any number of threads.
"""

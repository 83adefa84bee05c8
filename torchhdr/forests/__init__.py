"""Tree models grown on arrays. Each gives a ``Forest``, or a ``Cascade`` of them.

Rows are ``(n_rows, n_features)`` in float64, with NaN for missing. The estimators check them.
"""

"""PyTorch and Lightning for tables with missing values."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so nobody waits for what they do not need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""``python -m torchhdr``, the same as the ``torchhdr`` command."""

import sys

from torchhdr.cli import main

sys.exit(main())

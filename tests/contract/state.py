import random
from contextlib import contextmanager

import numpy as np
import torch


def _global_state():
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's generator": np.random.get_state()[1].tolist(),
        "NumPy's position": np.random.get_state()[2],
        "Python's generator": random.getstate(),
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "dtype": torch.get_default_dtype(),
    }


@contextmanager
def leaves_global_state_alone():
    before = _global_state()
    yield
    assert [name for name, value in _global_state().items() if value != before[name]] == []

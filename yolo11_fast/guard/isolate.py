"""The state of Python's and NumPy's global generators, as one value that can be compared and put back."""

import pickle
import random

import numpy as np


def host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def set_host_random_state(state: bytes) -> None:
    python_state, numpy_state = pickle.loads(state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)

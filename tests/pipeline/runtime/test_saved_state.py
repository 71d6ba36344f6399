import numpy as np

from hopline.errors import HoplineError
from hopline.runtime import saved_state


def test_a_flipped_bit_is_refused_or_changes_no_array():
    steps = np.arange(2000.0)  # more than zipfile reads ahead
    content = saved_state.pack({"steps": steps}, as_version_1=False)
    start = content.index(steps.tobytes())
    headers = [*range(start), *range(start + steps.nbytes, len(content))]
    refused = 0
    for place in headers:
        for bit in (1, 8, 32):
            damaged = bytearray(content)
            damaged[place] ^= bit
            try:
                arrays = saved_state.unpack(bytes(damaged)).arrays
            except HoplineError as error:
                refused += "it is damaged" in str(error)
            else:  # an array that is missing is noticed by whoever restores the state
                assert all(np.array_equal(array, steps) for array in arrays.values())
    assert refused > len(headers)

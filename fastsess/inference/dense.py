"""Dense arithmetic for the compiled loops of inference. A result depends on its operands alone, not on the batch."""

import functools

import numpy as np

from fastsess.data.click_counts import Floats
from fastsess.utils.jit import compile_inner_loop

# Sums may be reordered and fused, so that they vectorize. NaN and infinity keep their meaning.
REASSOCIATE = {"reassoc", "contract"}


@functools.partial(compile_inner_loop, fastmath=REASSOCIATE)
def compute_dot_product(left: Floats, left_row: int, right: Floats, right_row: int) -> np.float32:
    total = np.float32(0)
    for column in range(left.shape[1]):
        total += left[left_row, column] * right[right_row, column]
    return total

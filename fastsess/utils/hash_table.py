"""An open-addressing hash table for compiled loops, which maps each key to its index in an array of keys."""

import numpy as np
from numpy.typing import NDArray

from fastsess.utils.jit import compile_inner_loop

EMPTY = -1
SLOTS_PER_KEY = 8  # at most; a low load factor keeps the probe loop's branch predictable


@compile_inner_loop
def clear_slots(slots: NDArray[np.int32], key_count: int) -> int:
    """Empty the leading slots that `key_count` keys need, and return the mask of their indices."""
    size = 1
    while 2 * size <= SLOTS_PER_KEY * key_count:
        size *= 2
    for slot in range(size):
        slots[slot] = EMPTY
    return size - 1


@compile_inner_loop
def find_slot(slots: NDArray[np.int32], mask: int, keys: NDArray[np.int64], key: int) -> int:
    """Return the slot that holds the index of `key` in `keys`, or else the empty slot where that index belongs."""
    slot = (key * 0x9E3779B1 >> 15) & mask
    while slots[slot] != EMPTY and keys[slots[slot]] != key:
        slot = (slot + 1) & mask
    return slot

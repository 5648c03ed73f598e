"""A binary min-heap of integer keys, for the compiled top-k searches."""

from fastsess.data.ids import Indices
from fastsess.utils.jit import compile_inner_loop


@compile_inner_loop
def sift_down(heap: Indices, size: int, index: int, key: int) -> None:
    """Replace `heap[index]` by `key`, and restore the order of the min-heap `heap[:size]` below it."""
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= key:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = key

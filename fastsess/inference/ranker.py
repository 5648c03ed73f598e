"""A perceptron with one hidden layer, which adds a residual to each calibrated (prefix, item) entry.

Other items keep their scores, so the top-k search stays exact. The weights are one matrix [FEATURE_COUNT + 2, hidden]:
a row for each feature, the hidden bias, and the output weights.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from fastsess.data.click_counts import Floats
from fastsess.inference.dense import REASSOCIATE
from fastsess.inference.ranker_features import FEATURE_COUNT
from fastsess.utils.jit import compile_loop

HIDDEN_SIZE = 32
WEIGHT_SHAPE = (FEATURE_COUNT + 2, HIDDEN_SIZE)
CHUNK_PREFIXES = 64  # their features stay in the cache


def map_chunks(function: Callable[[int, int], Floats], prefix_count: int) -> Floats:
    """Concatenate `function(start, stop)` over consecutive ranges of the prefixes, on PyTorch's number of threads."""
    if prefix_count <= CHUNK_PREFIXES:
        return function(0, prefix_count)
    starts = range(0, prefix_count, CHUNK_PREFIXES)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # per call, so that no thread is alive at a fork
        return np.concatenate([*pool.map(function, starts, [*starts[1:], prefix_count])])


@functools.partial(compile_loop, fastmath=REASSOCIATE)
def apply_perceptron(features: Floats, weights: Floats) -> Floats:
    """[n] for `features` [n, FEATURE_COUNT]."""
    outputs = np.zeros(len(features), np.float32)
    for entry in range(len(features)):
        output = np.float32(0)
        # LLVM unrolls the inner loop and vectorizes this one. A constant trip count invites scalar unrolling instead.
        for unit in range(weights.shape[1]):
            hidden = weights[FEATURE_COUNT, unit]
            for column in range(FEATURE_COUNT):
                hidden += features[entry, column] * weights[column, unit]
            output += (np.float32(0) if hidden < 0 else hidden) * weights[FEATURE_COUNT + 1, unit]
        outputs[entry] = output
    return outputs

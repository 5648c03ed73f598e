"""Small random arguments for checking a kernel, with the dtypes, widths and optional arguments of a real call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Up to this size the sample has the real call's shape, so that launchers derive the same tiles and compile nothing new.
MAX_ROWS = 4096


def limit_rows(row_count: int) -> int:
    """At most `MAX_ROWS`, with the same remainder modulo 16, on which Triton specializes an integer argument."""
    return row_count if row_count <= MAX_ROWS else MAX_ROWS - 16 + row_count % 16


class Sampler:
    """Draws replacements for a kernel's arguments from a private generator.

    Each method takes the real argument, reads no value from it, and returns None for None. Only the first dimension
    changes, by `limit_rows`, so sizes that agree in the real call agree in the sample.
    """

    def __init__(self) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)
        # A sample function sets this if rounding can swap nearly equal scores, and so change a few integer outputs.
        self.has_near_ties = False

    def draw_like(self, argument: Any, scale: float = 1.0, *, keep_rows: bool = False) -> Any:
        """Nonzero floats within about ±`scale`, or zeros for an integer tensor. Any other argument is returned as is.

        The floats have five significant bits: every dtype holds them, and their products and short sums are exact.
        """
        if not isinstance(argument, Tensor):
            return argument
        shape = argument.shape if keep_rows or not argument.dim() else (limit_rows(len(argument)), *argument.shape[1:])
        if not argument.is_floating_point():
            return argument.new_zeros(shape)
        numerators = (2 * self._draw_integers(32, shape) - 31).to(argument)
        return numerators * 2.0 ** (round(math.log2(scale)) - 5)

    def draw_positive(self, argument: Tensor | None) -> Any:
        """Floats between 0 and 1, exclusive."""
        return None if argument is None else self.draw_like(argument).abs()

    def draw_indices(self, argument: Tensor | None, size: int) -> Any:
        """Indices below `size`, with repeats."""
        if argument is None:
            return None
        return self._draw_integers(max(1, size), (limit_rows(len(argument)), *argument.shape[1:])).to(argument)

    def draw_offsets(self, argument: Tensor | None, rows: Tensor | None, last_fraction: float = 0.0) -> Any:
        """Offsets that split the sampled `rows` into segments. The last has at least `last_fraction` of them."""
        if argument is None or rows is None:
            return None
        shape = (limit_rows(len(argument) - 1) + 1,)
        offsets = self._draw_integers(int(len(rows) * (1 - last_fraction)) + 1, shape).sort().values
        offsets[0], offsets[-1] = 0, len(rows)
        return offsets.to(argument)

    def _draw_integers(self, stop: int, shape: Sequence[int]) -> Tensor:
        return torch.randint(stop, tuple(shape), generator=self.generator, device="cpu")


# (sampler, *arguments of the real call) -> arguments for the check, outputs included
SampleFunction = Callable[..., Sequence[Any]]


def sample_rows(sampler: Sampler, *arguments: Any) -> list[Any]:
    """The sample function of a kernel that accepts any floats and has no index inputs."""
    return [sampler.draw_like(argument) for argument in arguments]

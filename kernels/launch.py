"""Launch configuration: block sizes, dot precision and the number of programs that saturate a GPU."""

import functools

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# With no GPU, few enough that a small input is both split over programs and looped over within each.
_PROCESSORS_WITHOUT_GPU = 2


def get_launch_options(warps: int = 4, stages: int = 2, fused: bool = True) -> dict[str, int]:
    """Compiler options. Without `maxnreg`, ptxas spills a few to fit one more program."""
    return {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": fused, "maxnreg": 255}


def cdiv(size: int, step: int) -> int:
    """`triton.cdiv`, without the microseconds that its wrapper costs on the host."""
    return -(-size // step)


def get_block_size(size: int, max_size: int = 1 << 30) -> int:
    """The power of two that covers `size`, from the 16 that `tl.dot` needs up to `max_size`."""
    return min(max_size, 1 << (max(16, size) - 1).bit_length())


def scale_block_for_interpreter(rows: int) -> int:
    """Enlarge the rows per program in the interpreter, whose run time depends on the program count."""
    return rows * 64 if INTERPRETED else rows


def get_dot_precision(dtype: torch.dtype) -> str:
    """The `tl.dot` precision of float32 operands in a call on `dtype`. tf32 is as precise as half inputs."""
    # set_float32_matmul_precision sets this too, and its own getter raises once a program has set this directly.
    relaxed = dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if relaxed else "tf32x3"


def is_hopper() -> bool:
    """Its tensor cores read their operands from shared memory, which leaves the registers for larger tiles."""
    return not INTERPRETED and _get_architecture(triton.runtime.driver.active.get_current_device()) == 90


@functools.cache
def _get_architecture(_current_device: int) -> int:
    return triton.runtime.driver.active.get_current_target().arch


@functools.cache
def count_processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _PROCESSORS_WITHOUT_GPU
    return torch.cuda.get_device_properties(device).multi_processor_count


def split_across_programs(
    step_count: int, program_count: int, device: torch.device, per_processor: int = 2
) -> tuple[int, int]:
    """Divides the loop of each of `program_count` programs until they saturate the GPU: (splits, steps in a split)."""
    max_splits = max(1, per_processor * count_processors(device) // max(1, program_count))
    steps_per_split = max(1, cdiv(step_count, max_splits))
    return max(1, cdiv(step_count, steps_per_split)), steps_per_split

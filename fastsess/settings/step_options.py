"""How training steps are executed. Neither option is stored in a model, and a resumed run may change both."""

from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from fastsess.errors import InputError

if TYPE_CHECKING:
    import torch

StepMode = Literal["auto", "eager", "static", "graph"]
Precision = Literal["float32", "bfloat16"]


class StepOptions(NamedTuple):
    step_mode: StepMode = "auto"
    precision: Precision = "float32"

    def resolve(self, device: "torch.device", is_built_in: bool, process_count: int) -> "StepOptions":
        """Validates both options, and replaces "auto".

        A custom backbone keeps the eager step by default: capture would freeze its Python control flow, and
        its own losses would see the padding.
        """
        import torch  # not at the top: the command line's help reads this module

        for name, value, choices in zip(self._fields, self, map(get_args, (StepMode, Precision)), strict=True):
            if value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        step_mode, precision = self
        if step_mode == "auto":
            step_mode = "graph" if device.type == "cuda" and is_built_in and process_count == 1 else "eager"
        if step_mode == "graph" and device.type != "cuda":
            raise InputError(f"step_mode=graph needs a CUDA device, not {device}; step_mode=static runs on any device")
        if step_mode != "eager" and process_count > 1:
            raise InputError(f"step_mode={step_mode} runs in one process, not {process_count}; use step_mode=eager")
        if precision == "bfloat16" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0)):
            raise InputError(f"precision=bfloat16 needs a CUDA device of compute capability 8.0 or later, not {device}")
        return StepOptions(step_mode, precision)

    def describe(self) -> str:
        """A suffix for the log; empty for a CPU's defaults."""
        return "" if self == ("eager", "float32") else f", step mode {self.step_mode}, {self.precision}"

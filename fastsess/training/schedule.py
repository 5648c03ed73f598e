"""The stage of each epoch, the learning rate schedule, and early stopping."""

from dataclasses import dataclass

from fastsess.errors import InputError
from fastsess.settings import Settings

WARM_UP_STEPS = 50
NEWEST_LEARNING_RATE_SCALE = 0.4

# The stages of a plan. The first two hold out the validation sessions, and may stop early.
STEPS = "steps"  # step decay: the learning rate is multiplied by 0.1 every `decay_every` epochs
STEADY = "steady"  # constant learning rate
ANNEAL = "anneal"  # linear decay to zero, on all sessions
NEWEST = "newest"  # one fine-tuning epoch on the validation sessions, which are the most recent


@dataclass
class Schedule:
    """The field names are keys of a checkpoint."""

    plan: list[str]  # the stage of each epoch; stopping early shortens it
    validating: bool
    decay_every: int
    patience: int
    epoch: int = 0
    step: int = 0  # within the epoch
    steps: int = 0  # the global step
    best: float = -1.0  # the highest validation score
    stale: int = 0  # epochs since the best one
    stops_early: bool = True  # False if sessions are held out only to fit the calibration
    anneal_holds_out: bool = False  # True if there is no earlier stage to fit the calibration in

    @classmethod
    def start(cls, settings: Settings, has_validation: bool) -> "Schedule":
        epochs = settings.epochs
        plan = [STEPS] * epochs
        if settings.schedule == "anneal":
            anneal_count = _count_anneal_epochs(epochs)
            plan = [STEADY] * (epochs - anneal_count) + [ANNEAL] * anneal_count + [NEWEST] * has_validation
        elif settings.calibrate and not settings.validate:
            raise InputError(
                "calibrate=true needs held-out sessions, and schedule=steps with validate=false holds out none; "
                "set validate=true, schedule=anneal or calibrate=false"
            )
        return cls(
            plan,
            (settings.validate or settings.calibrate) and has_validation,
            settings.decay_every,
            settings.patience,
            stops_early=settings.validate,
            anneal_holds_out=settings.calibrate and plan[0] == ANNEAL,
        )

    @property
    def finished(self) -> bool:
        return self.epoch >= len(self.plan)

    @property
    def stage(self) -> str:
        return self.plan[self.epoch]

    @property
    def holds_out(self) -> bool:
        return not self.finished and self.stage_holds_out(self.stage)

    def stage_holds_out(self, stage: str) -> bool:
        return self.validating and (stage in (STEPS, STEADY) or (stage == ANNEAL and self.anneal_holds_out))

    def get_progress(self, steps_per_epoch: int) -> float:
        return min(1, (self.epoch + (self.step + 1) / steps_per_epoch) / (len(self.plan) - self.plan.count(NEWEST)))

    def get_lr_scale(self, steps_per_epoch: int) -> float:
        """Return the multiplier of both learning rates for the next step."""
        if self.stage == STEPS:
            return 0.1 ** (self.epoch // self.decay_every)
        scale = min(1, (self.steps + 1) / min(WARM_UP_STEPS, steps_per_epoch))
        if self.stage == STEADY:
            return scale
        stage_epochs = self.epoch - self.plan.index(self.stage) + self.step / steps_per_epoch
        fraction = stage_epochs / self.plan.count(self.stage)
        return scale * (1 - fraction) * (NEWEST_LEARNING_RATE_SCALE if self.stage == NEWEST else 1)

    def end_epoch(self, score: float | None) -> None:
        """`score` is the validation score, if sessions were held out."""
        self.epoch, self.step = self.epoch + 1, 0
        if score is None or not self.stops_early:
            return
        self.best, self.stale = (score, 0) if score > self.best else (self.best, self.stale + 1)
        if self.stale >= self.patience:
            anneal_count = min(self.plan.count(ANNEAL), _count_anneal_epochs(self.epoch - self.stale + 1))
            self.plan[self.epoch :] = [ANNEAL] * anneal_count + [NEWEST] * self.plan.count(NEWEST)


def _count_anneal_epochs(epochs: int) -> int:
    return max(1, round(epochs / 3))

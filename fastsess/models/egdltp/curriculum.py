"""EGDLTP-CCL's contrast between a session's local and global views (eq. 19–22)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, softplus


@dataclass(frozen=True)
class CurriculumContrast:
    """A contrastive loss whose negatives become harder as training progresses.

    Args:
        negatives: ϖ, the number of candidate negatives per session.
        pace: ι, the exponent of eq. 20. With 0, all negatives are eligible from the first step.

    Example:
        >>> int(models.CurriculumContrast(16).open_negatives(progress=0.25))
        4
    """

    negatives: int = 16
    pace: float = 1.0

    def open_negatives(self, progress: float | Tensor) -> Tensor:
        """Eq. 20: the number of eligible negatives, counted from the easiest."""
        fraction = torch.as_tensor(progress, dtype=torch.float64).clamp_max(1) ** self.pace
        return (fraction * self.negatives).ceil().clamp_min(1)

    def draw(self, local: Tensor, progress: float | Tensor) -> Tensor:
        """[B, D]: a negative for each session, out of copies of `local` with shuffled rows and columns."""
        session_count, width = local.shape
        rows = torch.rand(self.negatives, session_count, device=local.device).argsort(1).T  # [B, ϖ]
        columns = torch.rand(self.negatives, width, device=local.device).argsort(1)  # [ϖ, D]
        with torch.no_grad():
            shuffled = local[rows].gather(2, columns.expand(session_count, -1, -1))
            easiest_first = cosine_similarity(shuffled, local.unsqueeze(1), dim=2).abs().argsort(1)  # eq. 19
        draws = torch.rand(session_count, 1, dtype=torch.float64, device=local.device)
        selected = easiest_first.gather(1, (draws * self.open_negatives(progress)).long())
        return local.index_select(0, rows.gather(1, selected)[:, 0]).gather(1, columns[selected[:, 0]])

    def __call__(self, local: Tensor, global_view: Tensor, progress: float | Tensor) -> Tensor:
        """Eq. 21, 22: −log σ(s_l·s_g) − log(1 − σ(z̃·s_g)), averaged over the sessions."""
        positive, negative = (local * global_view).sum(1), (self.draw(local, progress) * global_view).sum(1)
        return (softplus(-positive) + softplus(negative)).mean()

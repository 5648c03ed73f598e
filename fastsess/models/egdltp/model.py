"""EGDLTP-CCL's backbone (eq. 9–26)."""

import torch
from torch import Tensor, nn

from fastsess import ops
from fastsess.batching.batch import Batch, TrainingBatch
from fastsess.models.egdltp.curriculum import CurriculumContrast
from fastsess.models.egdltp.diffusion import Diffusion
from fastsess.models.egdltp.time_code import TimeCode
from fastsess.nn.backbone import Backbone, Cooccurrence
from fastsess.nn.gated_graph import FactorGatedGraph
from fastsess.nn.linear import Linear


class FactorProjection(nn.Module):
    """Eq. 9, with each factor at unit norm."""

    def __init__(self, width: int, factors: int) -> None:
        super().__init__()
        self.factor_width = width // factors
        self.weight, self.bias = Linear(width, width, bias=False), nn.Parameter(torch.zeros(width))

    def forward(self, embeddings: Tensor) -> Tensor:
        factors = self.weight(embeddings).sigmoid_() + self.bias
        return ops.normalize(factors.view(-1, self.factor_width)).view_as(embeddings)


class PatchLstm(nn.Module):
    """Eq. 17, along the clicks of each factor."""

    def __init__(self, factor_width: int, time_code: TimeCode) -> None:
        super().__init__()
        self.time_code = time_code
        self.from_input = Linear(factor_width, 3 * factor_width, bias=False)
        self.recurrent = nn.Parameter(torch.randn(factor_width, 3 * factor_width) / (3 * factor_width) ** 0.5)

    def forward(self, clicks: Tensor, batch: Batch) -> Tensor:
        from_input = self.from_input(clicks.unflatten(1, (-1, len(self.recurrent))))
        return ops.click_lstm(from_input, self.recurrent, self.time_code(batch), batch.click_offsets).flatten(1)


class EGDLTP(Backbone):
    """Factor embeddings, a time-aware gated network, and a readout by self-attention.

    Args:
        width: The embedding dimension D.
        time_code: The time encoding. None removes the gated graph layer and the LSTM.
        diffusion: Computes the global view. None removes the contrastive loss.
        contrast: The contrastive loss.
        contrast_weight: λ, its weight.
        factors: The number of factors, which must divide `width`.
        factor_projection: Whether to apply eq. 9.
        residual: Whether to add the LSTM's input to its output, and to average η instead of η ⊙ x′.

    Example:
        >>> backbone = models.EGDLTP(10, models.TimeCode(), None, models.CurriculumContrast())
        >>> batch = models.Batch.from_lists([[4, 2, 4], [7]])
        >>> backbone.readout(backbone.graph_step(torch.randn(3, 10), batch), batch).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        width: int,
        time_code: TimeCode | None,
        diffusion: Diffusion | None,
        contrast: CurriculumContrast,
        contrast_weight: float = 0.01,
        factors: int = 5,
        factor_projection: bool = True,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.factors = FactorProjection(width, factors) if factor_projection else nn.Identity()
        self.gated_graph = None if time_code is None else FactorGatedGraph(width // factors)
        self.lstm = None if time_code is None else PatchLstm(width // factors, time_code)
        self.qkv = Linear(width, 3 * width, bias=False)
        self.diffusion, self.contrast, self.contrast_weight = diffusion, contrast, contrast_weight
        self.residual = residual

    def project(self, embeddings: Tensor) -> Tensor:
        return self.factors(embeddings)

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        return x if self.gated_graph is None else self.gated_graph(x, batch)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks = batch.at_clicks(states)
        if self.lstm is not None:
            clicks = clicks + self.lstm(clicks, batch) if self.residual else self.lstm(clicks, batch)
        eta = ops.session_attention(self.qkv(clicks).unflatten(1, (3, -1)), batch.click_offsets) + clicks  # eq. 18
        return batch.mean(eta if self.residual else eta * clicks)

    def side_loss(self, sessions: Tensor, embeddings: Tensor, training_batch: TrainingBatch) -> Tensor | None:
        if self.diffusion is None:
            return None
        batch = training_batch.batch
        global_view = batch.mean(batch.at_clicks(self.diffusion(embeddings, batch.node_item)))  # s_g
        views = training_batch.drop_padding(sessions), training_batch.drop_padding(global_view)
        return self.contrast_weight * self.contrast(*views, training_batch.progress)  # eq. 26

    def start_epoch(self, embeddings: Tensor, cooccurrence: Cooccurrence) -> None:
        if self.diffusion is not None:
            self.diffusion.set_neighbours(embeddings, cooccurrence)

    def get_epoch_metrics(self, embeddings: Tensor) -> dict[str, float]:
        energies = [] if self.diffusion is None else self.diffusion.compute_energies(embeddings)
        return {f"energy_{layer}": value for layer, value in enumerate(energies)}

"""STAMP (Liu et al., 2018): attention over the clicks, gated by the last click. It has no recurrence."""

from torch import Tensor, nn

from fastsess.batching.batch import Batch
from fastsess.nn.backbone import Backbone
from fastsess.nn.functional import clip_norm
from fastsess.nn.linear import Linear
from fastsess.ops.attention_pool import attention_pool
from fastsess.registry import ModelSpec
from fastsess.settings import Settings, setting


class STAMPSettings(Settings):
    max_norm: float = setting(1.5, "ρ, the norm to which longer input vectors are rescaled", minimum=1e-3, mutable=True)


class STAMP(Backbone):
    """tanh(S g) ⊙ tanh(T x_n), where m is the mean click and g = m + Σ (w · σ(A x_t + B x_n + C m)) x_t.

    Args:
        width: The embedding dimension D.
        max_norm: The maximum norm of an input vector. Candidates are not rescaled.

    Example:
        >>> STAMP(10).readout(torch.randn(3, 10), models.Batch.from_lists([[4, 2, 4], [7]])).shape
        torch.Size([2, 10])
    """

    def __init__(self, width: int, max_norm: float = 1.5) -> None:
        super().__init__()
        self.max_norm = max_norm
        self.from_click, self.from_last, self.from_mean, self.session_output, self.last_output = (
            Linear(width, width, bias=False) for _ in range(5)
        )
        self.attention = Linear(width, 1, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.05)

    def graph_step(self, x: Tensor, batch: Batch) -> Tensor:
        return clip_norm(x, self.max_norm)

    def readout(self, states: Tensor, batch: Batch) -> Tensor:
        clicks, last = batch.at_clicks(states), batch.at_last_click(states)
        mean, layout = batch.mean(clicks), (batch.click_session, batch.click_age, batch.click_offsets)
        queries = self.from_last(last) + self.from_mean(mean)
        attended = attention_pool(clicks, self.from_click(clicks), queries, self.attention.weight, None, *layout)
        return self.session_output(mean + attended).tanh() * self.last_output(last).tanh()


_PAPER = {
    "initial_weights": "layerwise",
    "epochs": 10,
    "batch_size": 512,
    "learning_rate": 3e-3,
    "weight_decay": 0.0,
    "decay_every": 10,
}
SPEC = ModelSpec("STAMP", STAMP, STAMPSettings, {"paper": _PAPER})

"""`nn.Linear` on the kernels of `fastsess.ops.linear`."""

from torch import Tensor, nn

from fastsess.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def make_weights_positive(layer: nn.Linear) -> None:
    """Initialize the output layer of an attention that has no softmax and is the whole readout.

    Under cosine scores the sign of the attention weights decides the session vector's direction, and has no gradient.
    """
    layer.weight.detach().abs_()

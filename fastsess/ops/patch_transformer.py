"""One attention layer over the patches of a short series (EGDLTP-CCL eq. 13–16)."""

from typing import Any

import torch
from torch import Tensor

from fastsess.ops.runtime.checks import ArgumentValidator
from fastsess.ops.runtime.dispatch import get_accumulation_dtype, get_row_chunks, kernel, operator
from fastsess.ops.runtime.sampling import Sampler


def count_patches(length: int, patch: int, stride: int) -> int:
    return (length - patch) // stride + 2


def patch_transformer(
    series: Tensor,
    embed: Tensor,
    position: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    head: Tensor,
    *,
    stride: int,
    heads: int,
) -> Tensor:
    """Split each series into patches, embed them, apply one self-attention layer and a linear head.

    The last value is repeated `stride` times, which gives P = ⌊(L − patch) / stride⌋ + 2 patches. They attend to each
    other at scale 1/√(D / heads), and go through the head flattened.

    Args:
        series: [B, L].
        embed: [patch, D] the projection of a patch.
        position: [P, D] position embeddings.
        wq: [D, D] the query projection.
        wk: [D, D] the key projection.
        wv: [D, D] the value projection.
        head: [P·D, O].
        stride: The distance between the starts of patches, from 1.
        heads: The number of attention heads, which must divide D.

    Returns:
        [B, O] in the dtype of the inputs.

    Raises:
        ValueError: `stride` or `heads` is invalid, no patch fits the series, or the shapes disagree.

    Example:
        >>> shapes = (5, 8), (4, 16), (4, 16), (16, 16), (16, 16), (16, 16), (64, 3)
        >>> ops.patch_transformer(*map(torch.randn, shapes), stride=2, heads=2).shape
        torch.Size([5, 3])
    """
    validator = ArgumentValidator("patch_transformer")
    series, embed = validator.check_floats("series", series, "B L"), validator.check_floats("embed", embed, "patch D")
    (patch, width), length = embed.shape, series.shape[1]
    if stride < 1 or heads < 1 or width < heads or width % heads:
        raise ValueError(f"patch_transformer: needs stride ≥ 1 and heads that divide D={width}, got {stride}, {heads}")
    if length < 1 or not 1 <= patch <= length + stride:
        raise ValueError(f"patch_transformer: no patch of {patch} fits a series of {length} with stride {stride}")
    validator.sizes["patches"] = count_patches(length, patch, stride)
    validator.sizes["patches·D"] = validator.sizes["patches"] * width
    position, head = (
        validator.check_floats("position", position, "patches D"),
        validator.check_floats("head", head, "patches·D O"),
    )
    wq, wk, wv = (
        validator.check_floats("wq", wq, "D D"),
        validator.check_floats("wk", wk, "D D"),
        validator.check_floats("wv", wv, "D D"),
    )
    return _patch_transformer(series, embed, position, wq, wk, wv, head, stride, heads)


def _fold_projections(embed: Tensor, position: Tensor, *projections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens are linear in a patch and its position, so [q, k, v] = patch · folded[:patch] + folded[patch + p]."""
    with torch.autocast(embed.device.type, enabled=False):
        tokens, wqkv = torch.cat([embed, position]).to(get_accumulation_dtype(embed)), torch.cat(projections, 1)
        return tokens @ wqkv.to(tokens), tokens, wqkv.to(tokens)


class _Attention:
    """The fallback's forward pass over some series."""

    def __init__(self, series: Tensor, folded: Tensor, patch: int, stride: int, heads: int) -> None:
        starts = stride * torch.arange(len(folded) - patch, device=series.device)
        indices = starts[:, None] + torch.arange(patch, device=series.device)
        self.series_indices = indices.clamp_max(series.shape[1] - 1)
        self.patches = series[:, self.series_indices]  # [B, P, patch]
        projected = (self.patches @ folded[:patch] + folded[patch:]).unflatten(2, (3, heads, -1))
        self.q, self.k, self.v = projected.permute(2, 0, 3, 1, 4)  # [B, heads, P, D / heads]
        self.scale = self.q.shape[-1] ** -0.5
        # A softmax along an outer dimension vectorizes better than one along a short inner dimension.
        self.weights = (self.k @ self.q.mT * self.scale).softmax(2).mT
        self.flat = (self.weights @ self.v).transpose(1, 2).flatten(1)


def _sample_arguments(sampler: Sampler, series: Tensor, folded: Tensor, head: Tensor, *rest: Any) -> list[Any]:
    weights = [sampler.draw_like(weight, keep_rows=True) for weight in (folded, head)]
    return [sampler.draw_like(series), *weights, *map(sampler.draw_like, rest)]


def _sample_backward(sampler: Sampler, *arguments: Any) -> list[Any]:
    weight_gradients = [sampler.draw_like(gradient, keep_rows=True) for gradient in arguments[-2:]]
    return _sample_arguments(sampler, *arguments[:-2]) + weight_gradients


@kernel("patch_transformer", outputs=1, sample=_sample_arguments)
def patch_forward(
    series: Tensor, folded: Tensor, head: Tensor, patch: int, stride: int, heads: int, out: Tensor
) -> None:
    """folded [patch + P, 3·D] is in the accumulation dtype."""
    for chunk in get_row_chunks(len(series), folded.numel() + heads * len(folded) ** 2):
        torch.mm(_Attention(series[chunk], folded, patch, stride, heads).flat, head, out=out[chunk])


@kernel("patch_transformer", outputs=3, sample=_sample_backward)
def patch_backward(
    series: Tensor,
    folded: Tensor,
    head: Tensor,
    grad: Tensor,
    patch: int,
    stride: int,
    heads: int,
    dseries: Tensor,
    dfolded: Tensor,
    dhead: Tensor,
) -> None:
    """All three gradients are in the accumulation dtype."""
    for total in (dseries, dfolded, dhead):
        total.zero_()
    for chunk in get_row_chunks(len(series), folded.numel() + heads * len(folded) ** 2):
        # The softmax's gradient cancels, so float32 here would leave no margin for the rounding of `folded`.
        attention = _Attention(series[chunk].double(), folded.double(), patch, stride, heads)
        dhead += attention.flat.T @ grad[chunk].double()
        dflat = grad[chunk].double() @ head.T.double()
        dattended = dflat.unflatten(1, (len(attention.series_indices), heads, -1)).transpose(1, 2)
        dweights = dattended @ attention.v.mT
        dlogits = attention.weights * (dweights - (dweights * attention.weights).sum(3, keepdim=True)) * attention.scale
        dqkv = [dlogits @ attention.k, dlogits.mT @ attention.q, attention.weights.mT @ dattended]
        dprojected = torch.stack([p.transpose(1, 2) for p in dqkv], 2).flatten(2)  # [B, P, 3·D]
        dfolded[:patch] += attention.patches.flatten(0, 1).T @ dprojected.flatten(0, 1)
        dfolded[patch:] += dprojected.sum(0)
        dpatches = dprojected.to(folded) @ folded[:patch].T
        dseries[chunk].index_add_(1, attention.series_indices.flatten(), dpatches.flatten(1))


def _run_forward(backend: str, series: Tensor, *arguments: Any) -> None:
    *weights, head, stride, heads, out = arguments
    patch_forward(backend, series, _fold_projections(*weights)[0], head, len(weights[0]), stride, heads, out)


def _run_backward(backend: str, series: Tensor, *arguments: Any) -> None:
    *weights, head, grad, stride, heads, dseries, dtokens, dwqkv, dhead = arguments
    folded, tokens, wqkv = _fold_projections(*weights)
    dfolded = torch.empty_like(folded)
    patch_backward(backend, series, folded, head, grad, len(weights[0]), stride, heads, dseries, dfolded, dhead)
    torch.mm(dfolded, wqkv.T, out=dtokens)
    torch.mm(tokens.T, dfolded, out=dwqkv)


@operator(_run_forward)
def _patch_transformer(
    series: Tensor,
    embed: Tensor,
    position: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    head: Tensor,
    stride: int,
    heads: int,
) -> Tensor:
    return series.new_empty(series.shape[0], head.shape[1])


@operator(_run_backward)
def _patch_transformer_backward(
    series: Tensor,
    embed: Tensor,
    position: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    head: Tensor,
    grad: Tensor,
    stride: int,
    heads: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    width, sums = embed.shape[1], get_accumulation_dtype(series)
    return (
        series.new_empty(series.shape, dtype=sums),
        series.new_empty(embed.shape[0] + position.shape[0], width, dtype=sums),
        series.new_empty(width, 3 * width, dtype=sums),
        series.new_empty(head.shape, dtype=sums),
    )


def _backward(backend: str, grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    *tensors, stride, heads = saved
    dseries, dtokens, dwqkv, dhead = _patch_transformer_backward.op(backend, *tensors, grad, stride, heads)
    patch = tensors[1].shape[0]
    return dseries, dtokens[:patch], dtokens[patch:], *dwqkv.chunk(3, 1), dhead


_patch_transformer.register_backward(save_for_backward=lambda *arguments: arguments[:-1], backward=_backward)

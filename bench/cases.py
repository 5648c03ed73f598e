"""What is timed: one case per op, for the pytest suite, the report and the sweep."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from bench import generated
from bench.generated import DIGINETICA_ITEMS, DRESSIPI_ITEMS, session_lengths
from fastsess.ops.patch_transformer import count_patches
from tests.ops import inputs


class Size(NamedTuple):
    batch: int = 512
    item_count: int = DIGINETICA_ITEMS
    width: int = 100


class Case(NamedTuple):
    op: str
    size: Size
    label: str  # formatted with the fields of a size; it names all that the inputs depend on
    make: Callable[[Size], dict]
    flops: Callable[..., int] | None = None  # the minimum FLOP count, from the inputs; None if memory-bound
    naive_fits: bool = True
    compiles: bool = True
    to_scores: Callable[..., torch.Tensor] | None = None  # maps indices to scores, which tolerate swapped near-ties

    def __str__(self):
        return self.op

    def describe(self, size=None):
        return self.label.format(**(size or self.size)._asdict())

    def inputs(self, size=None):
        torch.manual_seed(0)
        return self.make(size or self.size)


def _make_propagate_inputs(size):
    graph = generated.attribute_graph(size.item_count)
    return {"graph": graph, "x": inputs.make_floats(graph.shape[0], size.width), "weights": [1 / 3] * 3}


def _count_patch_flops(series, embed, head, stride, **_):
    (batch, length), (patch, width) = series.shape, embed.shape
    patches = count_patches(length, patch, stride)
    return 6 * batch * (patches * width * (patch + 3 * width + 2 * patches) + head.numel())


CASES = [
    Case(
        "propagate",
        Size(item_count=DRESSIPI_ITEMS),
        "attribute graph of {item_count:,} items, 2 layers, width {width}",
        _make_propagate_inputs,
        lambda graph, x, **_: 8 * len(graph.matrix.values) * x.shape[1],
        compiles=False,  # torch.compile takes no sparse tensors
    ),
    Case(
        "diffusion_attention",
        Size(),
        "{item_count:,} items, 1 head, width {width}",
        lambda size: inputs.diffusion_attention(size.item_count, size.item_count, 1, size.width, size.width),
        lambda q, **_: 12 * q.numel() * q.shape[2],
        naive_fits=False,
    ),
    Case(
        "patch_transformer",
        Size(1024),
        "{batch:,} × 16, patch 4, stride 2, width 16, 2 heads",
        lambda size: inputs.patch_transformer(size.batch),
        _count_patch_flops,
    ),
    Case(
        "uniformity",
        Size(4096),
        "{batch:,} rows, width {width}",
        lambda size: inputs.uniformity(size.batch, size.width),
        lambda x, **_: 3 * len(x) * x.numel(),
        naive_fits=False,
    ),
    Case(
        "info_nce",
        Size(),
        "{batch:,} × {item_count:,}, width {width}",
        lambda size: inputs.info_nce(*size),
        lambda anchors, keys, **_: 6 * len(anchors) * keys.numel(),
    ),
    Case(
        "linear_cross_entropy",
        Size(),
        "{batch:,} × {item_count:,}, width {width}",
        lambda size: inputs.linear_cross_entropy(*size, terms=()),
        lambda x, items, **_: 6 * len(x) * items.numel(),
    ),
    Case(
        "target_attention_cross_entropy",
        Size(100),
        "{batch:,} sessions of 4 clicks on average × {item_count:,}, width {width}",
        lambda size: inputs.target_attention_cross_entropy(session_lengths(size.batch), size.item_count, size.width),
        # A single click has attention weight 1 regardless of its key.
        lambda keys, offsets, items, **_: 6 * (2 * len(keys) - int((offsets.diff() == 1).sum())) * items.numel(),
    ),
    Case(
        "topk",
        Size(1024),
        "{batch:,} × {item_count:,}, k = 20, width {width}",
        lambda size: inputs.topk(*size, k=20, terms=()),
        lambda x, items, **_: 2 * len(x) * items.numel(),
        to_scores=lambda indices, x, items, k: (x[:, None].double() * items[indices].double()).sum(2),
    ),
    Case(
        "rank",
        Size(1024),
        "{batch:,} × {item_count:,}, width {width}",
        lambda size: inputs.rank(*size, terms=()),
        lambda x, items, **_: 2 * len(x) * items.numel(),
    ),
    Case(
        "nearest_neighbours",
        Size(8192),
        "{batch:,} rows, k = 10, width {width}",
        lambda size: inputs.nearest_neighbours(size.batch, size.width, k=10),
        lambda x, **_: 2 * len(x) * x.numel(),
        naive_fits=False,
        to_scores=lambda indices, x, k: (x[:, None].double() - x[indices].double()).square().sum(2),
    ),
    Case(
        "session_attention",
        Size(),
        "{batch:,} sessions of 4 clicks on average, width {width}",
        lambda size: inputs.session_attention(session_lengths(size.batch), size.width),
        lambda qkv, offsets: 12 * int(offsets.diff().square().sum()) * qkv.shape[2],
        compiles=False,  # every batch groups differently, so each would recompile
    ),
    Case(
        "click_lstm",
        Size(),
        "{batch:,} sessions of 4 clicks on average, 5 factors, width {width} in all",
        lambda size: inputs.click_lstm(session_lengths(size.batch), 5, size.width // 5),
        lambda from_input, recurrent, **_: 6 * from_input.numel() * len(recurrent),
        compiles=False,  # as above
    ),
    Case("gru_gates", Size(2048), "{batch:,} rows, width {width}", lambda s: inputs.gru_gates(s.batch, s.width)),
    Case("normalize", Size(), "{item_count:,} rows, width {width}", lambda s: inputs.normalize(s.item_count, s.width)),
    Case("alignment", Size(), "{batch:,} rows, width {width}", lambda s: inputs.alignment(s.batch, s.width)),
]

"""Random keyword arguments for each op, named after it. Tensors that can have a gradient require one."""

import inspect

import torch
from torch.utils._pytree import tree_map_only

from fastsess import ops
from tests.ops.tolerance import get_differentiable_inputs

OPS = [name for name in ops.__all__ if inspect.isfunction(getattr(ops, name)) and name != "attribute_graph"]
DIFFERENTIABLE = [name for name in OPS if name not in ("topk", "rank", "nearest_neighbours")]


def make_floats(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def make_integer_floats(*shape, limit=2):
    """Floats whose sums and products are exact in any order, and often tie."""
    return torch.randint(-limit, limit + 1, shape).float().requires_grad_()


def make_indices(count, size):
    return torch.randint(max(1, size), (count,))


def lengths_to_offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def make_lengths(sessions, max_length=5):
    return torch.randint(max_length + 1, (sessions,)).tolist()


def normalize(rows=9, width=20, scale=3.0):
    return {"x": make_floats(rows, width), "scale": scale}


def alignment(rows=9, width=20):
    return {"x": make_floats(rows, width), "y": make_floats(rows, width)}


def uniformity(rows=19, width=20, t=2.0):
    return {"x": make_floats(rows, width), "t": t}


def info_nce(batch=9, n_keys=70, width=20, temperature=0.2):
    tensors = {
        "anchors": make_floats(batch, width),
        "keys": make_floats(n_keys, width),
        "positives": make_indices(batch, n_keys),
    }
    return {**tensors, "temperature": temperature}


def make_attention(lengths, width, counts=False):
    clicks = sum(lengths)
    keys, values = (make_floats(clicks, width, scale=max(1, width) ** -0.5) for _ in range(2))
    repeats = torch.randint(1, 4, (clicks,)).float() if counts else None
    return ops.TargetAttention(keys, values, lengths_to_offsets(lengths), repeats)


def make_pairs(lengths, n_items, draw=make_floats):
    return ops.Pairs(lengths_to_offsets(lengths), make_indices(sum(lengths), n_items), draw(sum(lengths)))


TERMS = ("item_offset", "pairs", "attention")


def make_scores(batch=9, n_items=70, width=20, terms=()):
    """Scores of about unit size, with the named optional terms."""
    optional = {
        "item_offset": lambda: torch.randn(n_items),
        "pairs": lambda: make_pairs(make_lengths(batch, 5 if n_items else 0), n_items),
        "attention": lambda: make_attention(make_lengths(batch), width, counts=True),
    }
    required = {"x": make_floats(batch, width, scale=max(1, width) ** -0.5), "items": make_floats(n_items, width)}
    return required | {term: optional[term]() for term in terms}


def make_exact_scores(batch, n_items, width, with_offsets=False):
    """Scores that are integers, so that every backend must put the items in one order."""
    required = {"x": make_integer_floats(batch, width), "items": make_integer_floats(n_items, width)}
    if not with_offsets:
        return required
    extra = make_pairs(make_lengths(batch, 5 if n_items else 0), n_items, make_integer_floats)
    return required | {"item_offset": make_integer_floats(n_items).detach(), "pairs": extra}


def linear_cross_entropy(batch=9, n_items=70, width=20, terms=TERMS):
    return make_scores(batch, n_items, width, terms) | {"targets": make_indices(batch, n_items)}


rank = linear_cross_entropy


def topk(batch=9, n_items=70, width=20, k=5, terms=TERMS):
    return make_scores(batch, n_items, width, terms) | {"k": k}


def nearest_neighbours(rows=19, width=20, k=3):
    return {"x": make_floats(rows, width), "k": k}


def target_attention_cross_entropy(lengths=(3, 1, 0, 5, 2), n_items=70, width=20, counts=False):
    return linear_cross_entropy(len(lengths), n_items, width, ()) | make_attention(lengths, width, counts)._asdict()


def make_graph(n_rows, n_cols, edges, draw=make_floats):
    values = draw(edges).detach() / 2
    return ops.SparseGraph.from_coo(make_indices(edges, n_rows), make_indices(edges, n_cols), values, (n_rows, n_cols))


def propagate(nodes=19, edges=60, width=20, weights=(0.5, -0.25, 0.75), n_rows=None):
    rows = None if n_rows is None else make_indices(n_rows, nodes)
    return {"graph": make_graph(nodes, nodes, edges), "x": make_floats(nodes, width), "weights": weights, "rows": rows}


def diffusion_attention(queries=9, keys=19, heads=2, width=20, value_width=12):
    return {
        "q": make_floats(queries, heads, width),
        "k": make_floats(keys, heads, width),
        "v": make_floats(keys, heads, value_width),
    }


def patch_transformer(batch=5, length=16, patch=4, stride=2, width=16, heads=2, outputs=16):
    patches = (length - patch) // stride + 2
    return {
        "series": make_floats(batch, length),
        "embed": make_floats(patch, width, scale=patch**-0.5),
        "position": make_floats(patches, width, scale=0.5),
        **{name: make_floats(width, width, scale=width**-0.5) for name in ("wq", "wk", "wv")},
        "head": make_floats(patches * width, outputs, scale=(patches * width) ** -0.5),
        "stride": stride,
        "heads": heads,
    }


def session_attention(lengths=(3, 1, 0, 5, 2), width=20):
    return {"qkv": make_floats(sum(lengths), 3, width), "offsets": lengths_to_offsets(lengths)}


def gru_gates(rows=9, width=20):
    return {
        "from_input": make_floats(rows, 3 * width),
        "from_state": make_floats(rows, 3 * width),
        "state": make_floats(rows, width),
    }


def click_lstm(lengths=(3, 1, 0, 5, 2), factors=2, width=20):
    return {
        "from_input": make_floats(sum(lengths), factors, 3 * width),
        "recurrent": make_floats(width, 3 * width, scale=max(1, width) ** -0.5),
        "shift": make_floats(sum(lengths)),
        "offsets": lengths_to_offsets(lengths),
    }


def make_example(op, **sizes):
    return globals()[op](**sizes)


def scale_inputs(inputs, **factors):
    """The same inputs, with the named ones multiplied."""
    return inputs | {name: (inputs[name].detach() * factor).requires_grad_() for name, factor in factors.items()}


def with_gradients_for(*names):
    """A `prepare` step that detaches all inputs but those named as in `get_differentiable_inputs`."""

    def detach_others(**inputs):
        kept = [id(get_differentiable_inputs(inputs)[name]) for name in names]
        return tree_map_only(torch.Tensor, lambda tensor: tensor if id(tensor) in kept else tensor.detach(), inputs)

    return detach_others


def with_zero_rows(*names):
    """A `prepare` step that zeroes every third row of the named inputs.

    The gradient of a zero row's direction is about 1e12, and would hide every other error. This step drops it.
    """

    def zero_rows(rows):
        is_zeroed = torch.arange(len(rows), device=rows.device) % 3 == 0
        return rows.masked_fill(is_zeroed.view(-1, *[1] * (rows.dim() - 1)), 0)

    return lambda **inputs: inputs | {name: zero_rows(inputs[name]) for name in names}

"""Each model's `paper` loss in padded, dense PyTorch, on the same weights: the baseline of the benchmarks.

Sessions are padded to the longest of their batch only, and catalogue-wide work takes the forms in `bench.eager`.
"""

import importlib

import torch
from torch.nn import functional

import fastsess
from bench import eager, padded_baselines
from fastsess import models, ops
from fastsess.models.egdltp.time_code import CONSTANT_GAP


class PaddedBatch:
    """B sessions of up to n nodes and L clicks, padded on the right."""

    def __init__(self, batch):
        device, self.lengths = batch.node_item.device, batch.lengths
        self.is_click = torch.arange(int(self.lengths.max()), device=device) < self.lengths[:, None]  # [B, L]
        nodes = batch.node_offsets.diff()
        is_node = torch.arange(int(nodes.max()), device=device) < nodes[:, None]
        self.is_node = is_node  # [B, n]
        local_index = is_node.nonzero()[:, 1]
        self.items = torch.zeros_like(is_node, dtype=torch.int64).masked_scatter(is_node, batch.node_item)  # [B, n]
        self.alias = torch.zeros_like(self.is_click, dtype=torch.int64).masked_scatter(
            self.is_click, local_index[batch.click_node]
        )
        rows, columns, values = batch.graph.coo()
        self.adjacency = values.new_zeros(2, *is_node.shape, is_node.shape[1])  # incoming and outgoing [B, n, n]
        self.adjacency[rows % 2, batch.node_session[columns], local_index[rows // 2], local_index[columns]] = values
        self.sessions, self.gaps = torch.arange(len(nodes), device=device), batch.gaps

    def get_ages(self):
        """[B, L] the distance of each click from the last one, and 0 for padding."""
        return (self.lengths[:, None] - self.is_click.cumsum(1)) * self.is_click

    def embed_nodes(self, encoder):
        return encoder.dropout(functional.embedding(self.items, encoder.table.weight))

    def at_clicks(self, states):
        return states[self.sessions[:, None], self.alias]

    def select_last(self, clicks):
        return clicks[self.sessions, self.lengths - 1]

    def sum(self, clicks):
        return (clicks * self.is_click[..., None]).sum(1)

    def mean(self, clicks):
        return self.sum(clicks) / self.lengths[:, None]

    def softmax(self, logits):
        """Over the clicks of [B, L, ...]."""
        return logits.masked_fill(~self.is_click[..., None], -torch.inf).softmax(1)

    def attend(self, qkv):
        return functional.scaled_dot_product_attention(*qkv.chunk(3, 2), self.is_click[:, None])


def run_gated_graph(step, x, batch):
    messages = torch.cat([batch.adjacency[0].to(x) @ step.incoming(x), batch.adjacency[1].to(x) @ step.outgoing(x)], 2)
    return step.gru((messages + step.message_bias).flatten(0, 1), x.flatten(0, 1)).view_as(x)


def _readout(backbone, states, batch):
    clicks = batch.at_clicks(states)
    last = batch.select_last(clicks)
    if isinstance(backbone, models.GCSAN):
        for block in backbone.blocks:
            attended = batch.attend(block.qkv(clicks))
            clicks = block.feed_forward(attended) + attended
        return torch.lerp(last, batch.select_last(clicks), backbone.attention_share)
    weights = backbone.q((backbone.from_last(last)[:, None] + backbone.from_click(clicks)).sigmoid())
    weights = batch.softmax(weights) if isinstance(backbone, models.TAGNN) else weights * batch.is_click[..., None]
    return backbone.merge(torch.cat([(weights * clicks).sum(1), last], 1))


class PaddedModel:
    """SR-GNN, GC-SAN and TAGNN."""

    def __init__(self, network, attributes):
        self.encoder, self.backbone, self.table = (
            network.encoder,
            network.encoder.backbone,
            network.encoder.table.weight,
        )

    def prepare(self, training_batch):
        """The work whose shapes depend on values, which cannot be compiled or captured."""
        return PaddedBatch(training_batch.batch)

    def __call__(self, training_batch, batch):
        backbone = self.backbone
        states = run_gated_graph(backbone.gated_graph, functional.embedding(batch.items, self.table), batch)
        logits = _readout(backbone, states, batch) @ self.table.T
        if isinstance(backbone, models.TAGNN):
            clicks = batch.at_clicks(states)
            logits = logits + (batch.softmax(backbone.to_keys(clicks) @ self.table.T) * (clicks @ self.table.T)).sum(1)
        return functional.cross_entropy(logits, training_batch.targets)


class PaddedAttrGAU(PaddedModel):
    def __init__(self, network, attributes):
        super().__init__(network, attributes)
        sizes = len(self.table), len(attributes.parents), len(attributes.leaves)
        self.triples, self.first_leaf = torch.from_numpy(attributes.triples).to(self.table.device), sum(sizes[:2])
        self.propagate = eager.get_baseline(
            "propagate", {"graph": ops.attribute_graph(self.triples, *sizes), "x": self.table}
        )

    def prepare(self, training_batch):
        batch = super().prepare(training_batch)
        batch.leaves = self.triples[torch.isin(self.triples[:, 0], training_batch.items), 2].unique()
        return batch

    def __call__(self, training_batch, batch):
        encoder, weights = self.encoder, self.encoder.constraints
        nodes, layers = torch.cat([self.table, encoder.convolution.weight]), encoder.convolution.layers + 1
        holistic = self.propagate(None, nodes, [1 / layers] * layers)
        states = [
            run_gated_graph(self.backbone.gated_graph, functional.embedding(batch.items, table), batch)
            for table in (holistic, nodes)
        ]
        enriched, raw, fused = (
            _readout(self.backbone, s, batch) for s in (*states, sum(map(encoder.fusion_dropout, states)))
        )
        items, leaves = training_batch.items, batch.leaves
        contrast = len(items) * eager.info_nce(holistic[items], self.table, items, weights.temperature)
        leaf_embeddings = encoder.convolution.weight[encoder.convolution.parent_count :]
        contrast += len(leaves) * eager.info_nce(
            holistic[self.first_leaf + leaves], leaf_embeddings, leaves, weights.temperature
        )
        return (
            eager.linear_cross_entropy(fused, self.table, training_batch.targets)
            + weights.layer_contrast * contrast
            + weights.alignment * eager.alignment(enriched, raw)
            + weights.uniformity * (eager.uniformity(enriched, 2) + eager.uniformity(raw, 2)) / 2
        )


class PaddedEGDLTP(PaddedModel):
    def __init__(self, network, attributes):
        super().__init__(network, attributes)
        self.propagate = eager.get_baseline(
            "propagate", {"graph": self.backbone.diffusion.graph.graph, "x": self.table}
        )

    def __call__(self, training_batch, batch):
        backbone, factors = self.backbone, self.backbone.factors
        projected = factors.weight(self.table).sigmoid() + factors.bias
        candidates = eager.normalize(projected.unflatten(1, (-1, factors.factor_width)), 1).flatten(1)
        states = self._graph_step(self.encoder.dropout(functional.embedding(batch.items, candidates)), batch)
        clicks = self._run_lstm(batch.at_clicks(states), batch)
        local = batch.mean((batch.attend(backbone.qkv(clicks)) + clicks) * clicks)
        view = batch.mean(batch.at_clicks(functional.embedding(batch.items, self._diffuse())))
        contrast = backbone.contrast_weight * backbone.contrast(local, view, training_batch.progress)
        return eager.linear_cross_entropy(local, candidates, training_batch.targets) + contrast

    def _graph_step(self, x, batch):
        step = self.backbone.gated_graph
        state, before, after = (rows.reshape(-1, step.width) for rows in (x, *(batch.adjacency @ x)))
        return step.update(state, before, after).view_as(x)

    def _run_lstm(self, clicks, batch):
        lstm, code = self.backbone.lstm, self.backbone.lstm.time_code
        steps = torch.arange(code.length, device=clicks.device)
        start = code.length - batch.lengths[:, None]  # series are padded on the left
        series = (
            (steps > start) * CONSTANT_GAP
            if batch.gaps is None
            else clicks.new_zeros(len(start), code.length).masked_scatter(steps >= start, batch.gaps)
        )
        gamma = eager.patch_transformer(
            series, code.embed, code.position, code.wq, code.wk, code.wv, code.head, code.stride, code.heads
        )
        shifts = gamma.gather(1, (start + steps[: clicks.shape[1]]).clamp_max(code.length - 1))
        from_input = lstm.from_input(clicks.unflatten(2, (-1, len(lstm.recurrent))))
        states = [clicks.new_zeros(len(clicks), from_input.shape[2], len(lstm.recurrent))]
        for click, shift in zip(from_input.unbind(1), shifts.unbind(1), strict=True):
            forget, input_gate, candidate = (click + (states[-1] + shift[:, None, None]) @ lstm.recurrent).chunk(3, 2)
            states.append(forget.sigmoid() * states[-1] + input_gate.sigmoid() * candidate.tanh())
        return torch.stack(states[1:], 1).flatten(2)

    def _diffuse(self):
        x, key_count = self.table, self.backbone.diffusion.key_count
        keys = torch.randint(len(x), (key_count,), device=x.device) if 0 < key_count < len(x) else slice(None)
        for layer in self.backbone.diffusion.layers:
            q, k, v = layer.query(x), layer.key(x[keys]), layer.value(x)
            attended = eager.diffusion_attention(q[:, None], k[:, None], v[keys, None])[:, 0]
            x = torch.lerp(x, (attended + self.propagate(None, v, [0, 1])) / 2, layer.step)
        return x


class PaddedBaseline(PaddedModel):
    def __init__(self, network, name):
        super().__init__(network, None)
        self.compute_loss = importlib.import_module(f"{padded_baselines.__name__}.{name}").compute_loss

    def __call__(self, training_batch, batch):
        return self.compute_loss(self.encoder, batch, training_batch.targets)


def build_padded_model(fitted_model):
    if fitted_model.name in padded_baselines.NAMES:
        return PaddedBaseline(fitted_model.network, fitted_model.name)
    model_class = (
        PaddedEGDLTP
        if fitted_model.name == "egdltp"
        else PaddedModel
        if fitted_model.attributes is None
        else PaddedAttrGAU
    )
    return model_class(fitted_model.network, fitted_model.clicked_attributes)


def build_padded_loss(fitted_model):
    """Return a function from a `TrainingBatch` to its loss, for a model under the `paper` recipe."""
    model = build_padded_model(fitted_model)

    def compute_loss(training_batch):  # the model's dense layers would otherwise run on the package's kernel
        with fastsess.backend("torch"):
            return model(training_batch, model.prepare(training_batch))

    return compute_loss

"""The default model's forward pass as one compiled loop, for inference on a CPU.

For a few sessions, the PyTorch modules take far longer to dispatch than to compute. They remain the definition, and
run on a GPU and under a forced backend. The loop's result for a session does not depend on its batch.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from fastsess.batching.host import Indices, SessionGraphs
from fastsess.inference.host_query import Floats, HostQuery
from fastsess.inference.intrinsics import multiply_add
from fastsess.models.pospool import PosPool
from fastsess.nn.encoder import ItemVectors
from fastsess.nn.next_item import NextItemModel
from fastsess.ops.normalize import MIN_NORM
from fastsess.ops.repeat_rows import PATTERN_BITS
from fastsess.utils.jit import compile_inner_loop, compile_loop


class CompiledEncoder:
    """A copy of the weights of a PosPool `network`, with or without AttrGAU and the repeat score."""

    def __init__(self, network: NextItemModel, backbone: PosPool, vectors: ItemVectors) -> None:
        head, width = network.repeat_score, backbone.position.shape[1]
        first_channel, *other_channels = map(_to_array, vectors.channels)
        self._pooling_weights = (
            first_channel,
            other_channels[0] if other_channels else first_channel[:0],
            _to_array(backbone.position),
            _stack_weights(backbone.output),
            float(network.scale),
        )
        if head is None:
            self._repeat_weights = *(np.zeros((rows, 0), np.float32) for rows in (width + 1, 0, 0)), np.zeros(0, int)
        else:
            self._repeat_weights = (
                _stack_weights(head.from_state),
                _to_array(torch.cat([*head.tables])),
                _stack_weights(head.out),
                np.cumsum([0, *map(len, head.tables)]),
            )

    @classmethod
    def from_network(cls, network: NextItemModel, vectors: ItemVectors) -> Self | None:
        """Return None for another backbone, including a subclass, or for another device or dtype."""
        backbone = network.encoder.backbone
        is_supported = vectors.candidates.is_cpu and vectors.candidates.dtype == torch.float32
        return cls(network, backbone, vectors) if type(backbone) is PosPool and is_supported else None

    def build_query(self, graphs: SessionGraphs) -> HostQuery:
        """`NextItemModel.build_query`. There is a pair for each node, whose value is 0 without a repeat score."""
        layout = graphs.click_offsets, graphs.click_node, graphs.node_offsets, graphs.node_item
        x, repeat_logits = _encode(*layout, *self._pooling_weights, *self._repeat_weights)
        return HostQuery(x, graphs.node_offsets, graphs.node_item, repeat_logits)


def _to_array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.detach().numpy())


def _stack_weights(layer: torch.nn.Linear) -> Floats:
    """[inputs + 1, outputs], with the bias in the last row."""
    return _to_array(torch.cat([layer.weight.T, layer.bias.unsqueeze(0)]))


@compile_loop
def _encode(
    click_offsets: Indices,
    click_node: Indices,
    node_offsets: Indices,
    node_item: Indices,
    first_channel: Floats,
    second_channel: Floats,
    positions: Floats,
    output_layer: Floats,
    scale: float,
    state_layer: Floats,
    feature_table: Floats,
    logit_layer: Floats,
    table_offsets: Indices,
) -> tuple[Floats, Floats]:
    width, hidden_size = first_channel.shape[1], state_layer.shape[1]
    x, repeat_logits = np.empty((len(click_offsets) - 1, width), np.float32), np.zeros(len(node_item), np.float32)
    pooled, state, hidden = np.empty(width, np.float32), np.empty(width, np.float32), np.empty(hidden_size, np.float32)
    for session in range(len(x)):
        start, stop = click_offsets[session], click_offsets[session + 1]
        consecutive_bits = 0
        for age in range(min(PATTERN_BITS, stop - start - 1)):
            consecutive_bits |= (click_node[stop - 1 - age] == click_node[stop - 2 - age]) << age
        for column in range(width):
            pooled[column] = 0
        for node in range(node_offsets[session], node_offsets[session + 1]):
            for column in range(width):
                state[column] = first_channel[node_item[node], column]
            for column in range(width if len(second_channel) else 0):
                state[column] += second_channel[node_item[node], column]
            latest_age, click_count, click_bits = 0, 0, 0
            for age in range(stop - start - 1, -1, -1):
                if click_node[stop - 1 - age] == node:
                    latest_age, click_count = age, click_count + 1
                    click_bits |= 1 << age if age < PATTERN_BITS else 0
                    position = positions[min(age, len(positions) - 1)]
                    for column in range(width):
                        pooled[column] += state[column] * position[column]
            if hidden_size == 0:
                continue
            _apply_layer(state_layer, state, hidden)
            repeat_count = stop - start - (node_offsets[session + 1] - node_offsets[session])
            # As in `get_repeat_features`.
            features = latest_age, click_count - 1, click_bits, stop - start - 1, repeat_count, consecutive_bits
            for index in range(len(features)):
                embedding = feature_table[min(table_offsets[index] + features[index], table_offsets[index + 1] - 1)]
                for column in range(hidden_size):
                    hidden[column] += embedding[column]
            repeat_logits[node] = logit_layer[hidden_size, 0]
            for column in range(hidden_size):
                repeat_logits[node] += (np.float32(0) if hidden[column] < 0 else hidden[column]) * logit_layer[
                    column, 0
                ]
        _apply_layer(output_layer, pooled, x[session])
        if scale:
            squared_norm = 0.0
            for column in range(width):
                squared_norm += np.float64(x[session, column]) ** 2
            factor = scale / max(np.sqrt(squared_norm), MIN_NORM)
            for column in range(width):
                x[session, column] *= factor
    return x, repeat_logits


@compile_inner_loop
def _apply_layer(layer: Floats, inputs: Floats, outputs: Floats) -> None:
    for column in range(len(outputs)):
        outputs[column] = layer[len(inputs), column]
    for row in range(len(inputs)):
        value = inputs[row]
        for column in range(len(outputs)):
            outputs[column] = multiply_add(value, layer[row, column], outputs[column])

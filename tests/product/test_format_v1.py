"""Every key that format version 1 stores, as a literal. Renaming an identifier must leave these strings unchanged."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

import fastsess

V1_DIRECTORY = Path(__file__).parent / "released" / "v1"

HEADER_KEYS = "format format_version weights"
MODEL_KEYS = "model recipe seed settings typical_gap items"
ATTRIBUTE_KEYS = "items leaves"
CHECKPOINT_KEYS = "identity state"
IDENTITY_KEYS = "model seed data"
STATE_KEYS = "schedule history loss_sum"
SCHEDULE_KEYS = "plan validating decay_every patience epoch step steps best stale"
STAGES = "steady anneal newest"
HISTORY_KEYS = """
    epoch stage steps examples seconds loss hr@5 hr@10 hr@20 mrr@5 mrr@10 mrr@20 ndcg@5 ndcg@10 ndcg@20
    """
SETTING_KEYS = """
    width max_clicks dropout scale repeat_score negatives neighbours calibrate initial_weights schedule epochs
    batch_size learning_rate item_learning_rate weight_decay decay_every patience validate positions residual blocks
    attention_share factors factor_projection gated_network times patch patch_stride patch_width patch_heads
    item_graph item_graph_k diffusion_layers diffusion_heads diffusion_step contrast_weight contrast_negatives
    curriculum_pace attribute_layers leaf_gain raw_channel enriched_scores fusion_dropout layer_contrast_weight
    temperature all_anchors alignment_weight uniformity_weight
    """
MODEL_SETTING_KEYS = {
    "srgnn": "positions",
    "tagnn": "positions",
    "gcsan": "residual blocks attention_share",
    "egdltp": """
        residual factors factor_projection gated_network times patch patch_stride patch_width patch_heads item_graph
        item_graph_k diffusion_layers diffusion_heads diffusion_step contrast_weight contrast_negatives curriculum_pace
        """,
}
COUNT_TENSORS = """
    counts.clicks counts.companions.counts counts.companions.items counts.companions.totals counts.recent
    counts.successors.counts counts.successors.items counts.successors.totals
    """
OPTIMIZER_PREFIXES = "optimiser/mean. optimiser/square. optimiser/steps."
OPTIMIZER_ROW_TENSORS = "optimiser/row_square optimiser/row_step"
# Prefixed with "network." in a model, and with "network/" and "best/" in a checkpoint.
NETWORK_TENSORS = {
    "egdltp-paper": """
    calibration encoder.backbone.diffusion.graph.neighbours encoder.backbone.diffusion.layers.0.key.weight
    encoder.backbone.diffusion.layers.0.query.weight encoder.backbone.diffusion.layers.0.value.weight
    encoder.backbone.diffusion.layers.1.key.weight encoder.backbone.diffusion.layers.1.query.weight
    encoder.backbone.diffusion.layers.1.value.weight encoder.backbone.factors.bias
    encoder.backbone.factors.weight.weight encoder.backbone.gated_graph.from_messages.weight
    encoder.backbone.gated_graph.gates_from_state.weight encoder.backbone.gated_graph.incoming.bias
    encoder.backbone.gated_graph.incoming.weight encoder.backbone.gated_graph.new_from_state.weight
    encoder.backbone.gated_graph.outgoing.bias encoder.backbone.gated_graph.outgoing.weight
    encoder.backbone.lstm.from_input.weight encoder.backbone.lstm.recurrent encoder.backbone.lstm.time_code.embed
    encoder.backbone.lstm.time_code.head encoder.backbone.lstm.time_code.position encoder.backbone.lstm.time_code.wk
    encoder.backbone.lstm.time_code.wq encoder.backbone.lstm.time_code.wv encoder.backbone.qkv.weight
    encoder.table.weight
    """,
    "gcsan-fast": """
    calibration encoder.backbone.blocks.0.feed_forward.0.bias encoder.backbone.blocks.0.feed_forward.0.weight
    encoder.backbone.blocks.0.feed_forward.2.bias encoder.backbone.blocks.0.feed_forward.2.weight
    encoder.backbone.blocks.0.qkv.weight encoder.backbone.gated_graph.gru.bias_hh
    encoder.backbone.gated_graph.gru.bias_ih encoder.backbone.gated_graph.gru.weight_hh
    encoder.backbone.gated_graph.gru.weight_ih encoder.backbone.gated_graph.incoming.bias
    encoder.backbone.gated_graph.incoming.weight encoder.backbone.gated_graph.message_bias
    encoder.backbone.gated_graph.outgoing.bias encoder.backbone.gated_graph.outgoing.weight
    encoder.table.neighbour_mean.neighbours encoder.table.weight repeat_score.from_state.bias
    repeat_score.from_state.weight repeat_score.out.bias repeat_score.out.weight repeat_score.tables.0
    repeat_score.tables.1 repeat_score.tables.2 repeat_score.tables.3 repeat_score.tables.4 repeat_score.tables.5
    """,
    "srgnn-fast-attrgau": """
    calibration encoder.backbone.from_click.bias encoder.backbone.from_click.weight encoder.backbone.from_last.bias
    encoder.backbone.from_last.weight encoder.backbone.gated_graph.gru.bias_hh
    encoder.backbone.gated_graph.gru.bias_ih encoder.backbone.gated_graph.gru.weight_hh
    encoder.backbone.gated_graph.gru.weight_ih encoder.backbone.gated_graph.incoming.bias
    encoder.backbone.gated_graph.incoming.weight encoder.backbone.gated_graph.message_bias
    encoder.backbone.gated_graph.outgoing.bias encoder.backbone.gated_graph.outgoing.weight
    encoder.backbone.merge.bias encoder.backbone.merge.weight encoder.backbone.position encoder.backbone.q.weight
    encoder.convolution.weight encoder.table.neighbour_mean.neighbours encoder.table.weight
    repeat_score.from_state.bias repeat_score.from_state.weight repeat_score.out.bias repeat_score.out.weight
    repeat_score.tables.0 repeat_score.tables.1 repeat_score.tables.2 repeat_score.tables.3 repeat_score.tables.4
    repeat_score.tables.5
    """,
    "tagnn-paper-attrgau": """
    calibration encoder.backbone.from_click.bias encoder.backbone.from_click.weight encoder.backbone.from_last.bias
    encoder.backbone.from_last.weight encoder.backbone.gated_graph.gru.bias_hh
    encoder.backbone.gated_graph.gru.bias_ih encoder.backbone.gated_graph.gru.weight_hh
    encoder.backbone.gated_graph.gru.weight_ih encoder.backbone.gated_graph.incoming.bias
    encoder.backbone.gated_graph.incoming.weight encoder.backbone.gated_graph.message_bias
    encoder.backbone.gated_graph.outgoing.bias encoder.backbone.gated_graph.outgoing.weight
    encoder.backbone.merge.bias encoder.backbone.merge.weight encoder.backbone.q.weight
    encoder.backbone.to_keys.weight encoder.convolution.weight encoder.table.weight
    """,
}
BUFFERS = "calibration encoder.table.neighbour_mean.neighbours"
CHECKPOINT_MODEL = "srgnn-fast-attrgau"


def read_keys(directory):
    """Return (metadata, tensor names)."""
    metadata = json.loads((directory / "model.json").read_text())
    with safe_open(directory / metadata["weights"], "np") as file:
        return metadata, set(file.keys())


def build_names(prefixes, names):
    return {prefix + name for prefix in prefixes.split() for name in names.split()}


def get_setting_keys(model_name, is_fixture):
    """A version 1 file holds every model's settings. A file written now holds those of its own model."""
    other_keys = {key for keys in MODEL_SETTING_KEYS.values() for key in keys.split()} if not is_fixture else set()
    return set(SETTING_KEYS.split()) - other_keys | set(MODEL_SETTING_KEYS[model_name].split())


def assert_has_keys(actual, expected, exact):
    """A later format version may add keys, so only the version 1 fixtures match exactly."""
    expected = set(expected.split()) if isinstance(expected, str) else expected
    assert (set(actual) if exact else set(actual) & expected) == expected


@pytest.mark.parametrize("is_fixture", [True, False], ids=["fixture", "saved-again"])
@pytest.mark.parametrize("name", NETWORK_TENSORS)
def test_model_stores_version_1_keys(name, is_fixture, tmp_path):
    if not is_fixture:
        fastsess.load(V1_DIRECTORY / name).save(tmp_path)
    metadata, tensor_names = read_keys(V1_DIRECTORY / name if is_fixture else tmp_path)
    has_attributes = name.endswith("attrgau")
    assert metadata["format"] == "fastsess"
    assert_has_keys(metadata, f"{HEADER_KEYS} {MODEL_KEYS}" + " attributes" * has_attributes, is_fixture)
    assert_has_keys(metadata["settings"], get_setting_keys(metadata["model"], is_fixture), is_fixture)
    expected = build_names("network.", NETWORK_TENSORS[name]) | set(COUNT_TENSORS.split())
    if has_attributes:
        assert_has_keys(metadata["attributes"], ATTRIBUTE_KEYS, is_fixture)
        expected.add("item_leaves")
    assert_has_keys(tensor_names, expected, is_fixture)


@pytest.mark.parametrize("is_fixture", [True, False], ids=["fixture", "trained-again"])
def test_checkpoint_stores_version_1_keys(is_fixture, tmp_path):
    if not is_fixture:
        inputs = json.loads((V1_DIRECTORY / "given.json").read_text())
        model = fastsess.Recommender("srgnn", inputs["attributes"], width=4, epochs=3, batch_size=12)
        model.fit(inputs["sessions"], out=tmp_path, max_steps=3, progress=False)
    metadata, tensor_names = read_keys((V1_DIRECTORY / CHECKPOINT_MODEL if is_fixture else tmp_path) / "checkpoint")
    state, network_names = metadata["state"], NETWORK_TENSORS[CHECKPOINT_MODEL]
    assert_has_keys(metadata, f"{HEADER_KEYS} {CHECKPOINT_KEYS}", is_fixture)
    assert_has_keys(metadata["identity"], {*IDENTITY_KEYS.split(), *get_setting_keys("srgnn", is_fixture)}, is_fixture)
    assert_has_keys(state, STATE_KEYS, is_fixture)
    assert_has_keys(state["schedule"], SCHEDULE_KEYS, is_fixture)
    assert_has_keys(state["schedule"]["plan"], STAGES, True)
    assert_has_keys(state["history"][0], HISTORY_KEYS, is_fixture)
    adam_names = set(network_names.split()) - {*BUFFERS.split(), "encoder.table.weight"}
    expected = build_names("network/ best/", network_names) | build_names(OPTIMIZER_PREFIXES, " ".join(adam_names))
    assert_has_keys(tensor_names, expected | set(OPTIMIZER_ROW_TENSORS.split()), is_fixture)


def test_step_schedule_stores_version_1_stage(tmp_path):
    fastsess.Recommender(recipe="paper", width=4, epochs=1).fit([["a", "b"]], out=tmp_path, progress=False)
    assert json.loads((tmp_path / "history.jsonl").read_text())["stage"] == "steps"

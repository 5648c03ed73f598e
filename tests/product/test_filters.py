"""Seen items and allow and deny lists, in recommending and evaluating."""

import pytest

import fastsess
from tests.helpers import create_recommender, get_dataset, get_fitted_model, run_cli, run_cli_json, write_log


def get_filters(name):
    ids = get_fitted_model().item_ids
    filters = {"exclude_seen": True, "allow": ids[10:], "deny": ids[-7:]}
    return filters if name == "all" else {name: filters[name]}


def get_examples(sessions):
    return [(clicks[:end], clicks[end]) for clicks in sessions for end in range(1, len(clicks))]


def compute_mrr(rows, examples):
    ranks = [row.index(target) + 1 for row, (_, target) in zip(rows, examples, strict=True) if target in row]
    return sum(1 / rank for rank in ranks) / len(examples)


@pytest.mark.parametrize("name", ["exclude_seen", "allow", "deny", "all"])
@pytest.mark.parametrize("k", [3, 20])
def test_filtered_report_equals_recommend_and_naive_baselines(name, k):
    model, filters = get_fitted_model(), get_filters(name)
    catalogue, ids = model.fitted_model.catalogue, model.item_ids
    popular = [ids[index] for index in catalogue.by_popularity]
    sessions = [*get_dataset()[1].to_lists(), popular, ["?", *ids[:2]]]
    examples, report = get_examples(sessions), model.report(sessions, k, **filters)

    def apply_filters(items, prefix):
        excluded = {*filters.get("deny", []), *prefix * ("exclude_seen" in filters)}
        return [item for item in dict.fromkeys(items) if item in filters.get("allow", ids) and item not in excluded]

    def get_successors(prefix):
        known = [ids.index(item) for item in prefix if item in ids]
        return [ids[index] for last in known[-1:] for index in catalogue.counts.successors.items[last] if index >= 0]

    expected = {
        "model": model.recommend([prefix for prefix, _ in examples], k, **filters).items,
        "popularity": [apply_filters(popular, prefix)[:k] for prefix, _ in examples],
        "transitions": [apply_filters(get_successors(prefix) + popular, prefix)[:k] for prefix, _ in examples],
        "recency": [apply_filters(p[::-1] + get_successors(p) + popular, p)[:k] for p, _ in examples],
    }
    for label, metrics in {"model": report.metrics, **report.baselines}.items():
        assert metrics[f"mrr@{k}"] == pytest.approx(compute_mrr(expected[label], examples)), label
    filtered_count = sum(target in ids and not apply_filters([target], prefix) for prefix, target in examples)
    assert report.metrics["filtered_targets"] == filtered_count > 0
    assert model.evaluate(sessions, k, **filters) == report.metrics


def test_empty_allow_list_gives_empty_rows():
    model = get_fitted_model()
    assert model.recommend([model.item_ids[:2], []], allow=[]).items == [[], []]
    report = model.report(get_dataset()[1], allow=[], exclude_seen=True)
    assert report.metrics["hr@20"] == report.baselines["transitions"]["hr@20"] == 0


@pytest.mark.parametrize(
    "template",
    ["{0}\n{1}\n", "{0},sold out\n{1},sold out\n", '"{0}"\r\n"{1}"\r\n', "reason;sku\nsold out;{0}\nrecalled;{1}\n"],
)
def test_deny_file_is_read_as_a_table(template, tmp_path):
    model, session = get_fitted_model(), get_fitted_model().item_ids[:1]
    best = model.recommend([session], k=5).items[0]
    model.save(tmp_path / "model")
    (tmp_path / "deny.csv").write_text(template.format(*best))
    arguments = ["recommend", tmp_path / "model", *session, "-k", 3, "--deny", tmp_path / "deny.csv"]
    assert run_cli_json(*arguments)["items"] == best[2:]
    assert model.recommend([session], k=3, deny=str(tmp_path / "deny.csv")).items == [best[2:]]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_deny_accepts_a_data_frame(library):
    model, session = get_fitted_model(), get_fitted_model().item_ids[:1]
    best = model.recommend([session], k=5).items[0]
    frame = pytest.importorskip(library).DataFrame({"reason": ["sold out"] * 2, "item_id": best[:2]})
    assert model.recommend([session], k=3, deny=frame).items == [best[2:]]


def test_deny_list_that_matches_nothing_must_be_readable():
    model, ids = get_fitted_model(), get_fitted_model().item_ids
    assert model.recommend([ids[:1]], deny=["never clicked"]).items == model.recommend([ids[:1]]).items
    with pytest.raises(fastsess.InputError, match="matches no item"):
        model.recommend([ids[:1]], deny=[f"{ids[0]} {ids[1]}"])


def test_unknown_id_may_contain_separators_that_known_ids_contain():
    model = create_recommender().fit([["shirt", "blue shirt"]], progress=False)
    assert len(model.recommend([["shirt"]], deny=["red shirt"]).items[0]) == 2


def test_evaluate_command_applies_filters(tmp_path):
    pytest.importorskip("duckdb")
    filters = get_filters("all")
    get_fitted_model().save(tmp_path / "model")
    arguments = ["evaluate", tmp_path / "model", write_log(tmp_path / "test.csv", get_dataset()[1]), "--exclude-seen"]
    for name in ("allow", "deny"):
        (tmp_path / name).write_text("\n".join(filters[name]))
        arguments += [f"--{name}", tmp_path / name]
    expected = get_fitted_model().evaluate(get_dataset()[1], **filters)
    assert run_cli_json(*arguments)["test"] == expected
    assert f"rule out {expected['filtered_targets']} targets" in run_cli(*arguments)[1]

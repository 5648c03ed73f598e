"""Exports as users have them. `inputs/README.md` describes the expected results in `inputs/cases.json`."""

import json
from pathlib import Path

import pytest

from fastsess.data import read_attributes, read_sessions
from fastsess.errors import InputError

pytest.importorskip("duckdb")

INPUTS = Path(__file__).parent / "inputs"
CASES = json.loads((INPUTS / "cases.json").read_text())
# The files that are ambiguous, and the options that settle them.
RESOLUTIONS = {
    "null-session.csv": {"skip_bad_rows": True},
    "foreign-time.csv": {"time": "Zeitpunkt"},
    "zone-names.csv": {"time_zone": "Europe/London"},
    "inch-mark.csv": {"quoting": "none"},
}


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["kind"] != "attributes"], ids=lambda case: case["path"]
)
def test_read_sessions_matches_case(case):
    path, options = INPUTS / case["path"], case.get("options", {})
    if path.suffix == ".xlsx":
        pytest.importorskip("python_calamine")
    if path.name in RESOLUTIONS:
        with pytest.raises(InputError, match=case["error"]):
            read_sessions(path, **options)
    sessions = read_sessions(path, **options, **RESOLUTIONS.get(path.name, {}))
    if "examples" in case:
        bounds = zip(*sessions.get_example_ranges(), strict=True)
        assert (
            sorted(sessions.item_ids[sessions.clicks[start : end + 1]].tolist() for start, end in bounds)
            == case["examples"]
        )
    else:
        assert sorted(list(map(str, session)) for session in sessions.to_lists()) == case["sessions"]
    if "first_time" in case:
        assert sessions.times.min() == case["first_time"]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["kind"] == "attributes"], ids=lambda case: case["path"]
)
def test_read_attributes_matches_case(case):
    attributes = read_attributes(INPUTS / case["path"])
    leaves = {item: attributes.for_items([item]).leaves for item in attributes.item_ids}
    assert leaves[case["same_leaves"][0]] == leaves[case["same_leaves"][1]]
    assert leaves[case["other_leaves"][0]] != leaves[case["other_leaves"][1]]

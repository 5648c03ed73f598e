"""A pytest plugin (`-p bench.failure_table`) that groups failures by test, backend and cause."""

import os
import re
from collections import defaultdict

import pytest
import torch

_TOLERANCE_FAILURE = re.compile(r"([^;:]+) is off by .*? ([\d.e+]+|inf) times the tolerance")
_BACKEND = re.compile(r"\w+(-gpu)?-b?float\d+")
_MAX_CAUSE_LENGTH = 110


def parse_causes(message):
    """(cause, error over tolerance) for each result that a failure's message names; 0 for other failures."""
    first_line = message.strip().partition("\n")[0]
    causes = [(name.strip(), float(ratio)) for name, ratio in _TOLERANCE_FAILURE.findall(first_line)]
    return causes or [(re.sub(r"\b\d[\d.e+-]*", "N", first_line)[:_MAX_CAUSE_LENGTH], 0.0)]


def format_table(failures):
    """One line per (test function, backend, cause), from (test id, message) pairs."""
    groups = defaultdict(list)
    for test_id, message in failures:
        function, _, parameters = test_id.rpartition("/")[2].partition("[")
        backend = _BACKEND.search(parameters)
        for cause, ratio in parse_causes(message):
            groups[re.sub(r"test_|\.py:", "", function), backend[0] if backend else "", cause].append(ratio)
    return [
        f"{len(ratios):3} {f'{max(ratios):.3g}' if max(ratios) else '':>8}  {' '.join(key)}"
        for key, ratios in sorted(groups.items())
    ]


def _get_message(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    return f"{crash.message}\nat {crash.path}:{crash.lineno}" if crash else str(report.longrepr)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A device fault would fail every later test of its process, so the worker exits and pytest-xdist replaces it."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("failed", "error") for report in terminalreporter.getreports(outcome)]
    failures = sorted((report.nodeid, _get_message(report)) for report in reports)
    if failures:
        terminalreporter.section("failures")
        terminalreporter.line("\n".join(f"{test_id}\n    {message[-1500:]}" for test_id, message in failures))
        terminalreporter.section("count, largest error over tolerance, test, backend, cause")
        terminalreporter.line("\n".join(format_table(failures)))

"""Every finding says what is wrong, what that does to the answer, and what to do."""

import ast

import numpy as np
from support import ROOT

from numpyro_coarea.diagnostics.findings import Finding
from numpyro_coarea.diagnostics.report import Report


def test_every_finding_is_built_with_all_three_parts():
    calls = [
        (f"{path.name}:{node.lineno}", node)
        for path in ROOT.glob("numpyro_coarea/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "Finding"
    ]
    assert len(calls) > 25
    for place, call in calls:
        parts = dict(zip(("kind", "message", "next_step"), call.args, strict=False))
        parts |= {keyword.arg: keyword.value for keyword in call.keywords}
        assert parts.keys() == {"kind", "message", "effect", "next_step"}, place
        assert all(getattr(part, "value", True) for part in parts.values()), place


def test_a_finding_prints_its_parts_in_order():
    finding = Finding("ess", "Too few.", "Draw more.", effect="Noisy means.")
    assert str(finding) == "Too few. Noisy means. Draw more."
    assert str(Finding("ess", "Too few.", "Draw more.")) == "Too few. Draw more."
    report = Report((finding,), {}, {"projection": 0, "reverse": 0, "non_finite": 0}, 1, 9, np.nan)
    assert "* Too few.\n  Effect: Noisy means.\n  What to do: Draw more.\n" in str(report)

"""Writes the outcomes of ONNX's node tests into docs/operators.md, between its two markers."""

import collections
import re
from pathlib import Path

import onnx
import onnxruntime as ort

from conformance.node_cases import DISPUTES, Verdict
from onnxruntime_ep_coreml import _core

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)
CONTRIB = "com.microsoft."


def passed(outcomes):
    return [outcome for outcome in outcomes if outcome.verdict is Verdict.PASSED]


def operators_in(outcomes):
    return collections.Counter(outcome.operator for outcome in outcomes if outcome.operator)


def table(header, rows):
    return "".join(f"|{'|'.join(map(str, row))}|\n" for row in [header, "-" * len(header), *rows])


def totals(outcomes):
    columns = outcomes.values()
    rows = [
        [verdict.value, *(sum(outcome.verdict is verdict for outcome in column) for column in columns)]
        for verdict in Verdict
    ]
    rows.append(["Operators with a case that passes", *(len(operators_in(passed(each))) for each in columns)])
    return table(["Outcome", *outcomes], rows)


def operators(outcomes):
    builders = {name for name in _core.operator_names() if not name.startswith(CONTRIB)}
    cases = operators_in(outcomes["CPU"])
    columns = [operators_in(passed(each)) for each in outcomes.values()]
    rows = [
        [name if name in builders else f"{name} †", cases[name], *(column[name] for column in columns)]
        for name in sorted(builders | set(columns[0]))
    ]
    return table(["Operator", "Cases", *outcomes], rows)


def write_page(outcomes):
    """`outcomes` has a list for each back end."""
    contrib = [name.removeprefix(CONTRIB) for name in _core.operator_names() if name.startswith(CONTRIB)]
    disputes = [[f"`{pattern}`", reason] for pattern, reason in DISPUTES.items()]
    parts = [
        f"{len(outcomes['CPU']):,} cases of ONNX {onnx.__version__}, on ONNX Runtime {ort.__version__}:\n",
        totals(outcomes),
        table(["Disputed cases", "Why"], disputes),
        "## Default domain\n",
        "The back ends' columns count the cases that pass. † marks a function that ONNX Runtime inlines.\n",
        operators(outcomes),
        "## com.microsoft\n",
        ", ".join(contrib) + ".\n",
    ]
    PAGE.write_text(GENERATED.sub(lambda _: "\n".join(parts), PAGE.read_text("utf-8")), "utf-8")

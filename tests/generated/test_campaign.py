"""A few seeds of the long run, and its count."""

from generated.campaign import COUNTED, Ledger
from harness import run_python


def test_a_run_finds_nothing_and_goes_on_where_it_stopped(tmp_path):
    code = "from pathlib import Path; from generated.campaign import Ledger, run\n"
    code += f"for graphs in (1, 120): run(Ledger(Path({str(tmp_path)!r})), graphs, first_seed=0)"
    run_python(code)
    ledger = Ledger(tmp_path)
    entries, totals = ledger.entries(), ledger.totals()
    assert [each["seed"] for each in entries] == list(range(len(entries)))
    assert not [fault for each in entries for fault in each["faults"]]
    assert totals[COUNTED] >= 120 and totals["with other sizes"] and totals["with share_a_weight"]

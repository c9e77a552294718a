"""The display of progress, in a notebook and in a log."""

import sys
import time
from types import ModuleType

import pytest

from sparkhf.progress import progress


@pytest.mark.parametrize("in_notebook", [True, False])
def test_a_notebook_gets_one_line_redrawn_and_a_log_gets_whole_lines(monkeypatch, capsys, in_notebook):
    if in_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    monkeypatch.setattr("sparkhf.progress.SECONDS_BETWEEN_LOG_LINES", 0.01)
    done = [5]
    shown = ""
    deadline = time.monotonic() + 60
    with progress("Scoring", 20, lambda: done[-1]):
        done.append(12)
        while "12/20 rows" not in (shown := shown + capsys.readouterr().err):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        done.append(20)
    shown += capsys.readouterr().err
    assert "20/20 rows" in shown.splitlines()[-1]
    assert ("\r" in shown, shown.count("\n") == 1) == (in_notebook, in_notebook)

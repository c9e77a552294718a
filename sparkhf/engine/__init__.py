"""One process running one model. Start with `scorer.py`, which takes rows and gives results.

The driver turns the settings into a `ModelSpec` (`specify.py`). On a worker, `loading.py` opens that model through one
of the `backends`, which `planner.py` chooses once for each node. torch is imported only when a backend needs it.
"""

"""Scores rows with a model in an OpenAI-compatible server. Start with `scorer.py`. Nothing here imports torch.

`connection.py` sends a request until it is answered, within the `limits.py` that `limit_sharing.py` holds for all tasks
of a job. `node_server.py` starts a server on the node, and `keeper.py` ends it. `specify.py` runs on the driver.
"""

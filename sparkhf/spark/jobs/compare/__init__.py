"""The compare job. `job.py` has its steps in order, and each step has a file:

sides       opens the two models, each with its own settings, and runs them
sample      draws the rows
agreement   says for each row whether the two results agree, and adds that up
labelled    measures both on the rows' labels, and tests the difference
"""

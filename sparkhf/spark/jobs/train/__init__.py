"""The training job. `job.py` has its steps in order, and each step has a file:

setup          checks the settings, and opens the model, the tables and MLflow; advice has its warnings
data           reads the labelled rows, and builds the objective from them
launch         shards the rows, and runs the ranks
measuring      scores the validation rows with the best epoch's model, and chooses its threshold
registration   logs that model to MLflow, registers it and promotes it
"""

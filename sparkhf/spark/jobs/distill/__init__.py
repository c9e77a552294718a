"""The job that makes a cascade. `job.py` has its steps in order, and each step has a file:

budget         divides "rows" between training and calibration, and refuses too few
teacher        opens the teacher, and has the scoring job label a sample
sampling       draws the samples
selection      chooses the training rows, partly by what a first student is unsure of
student        trains the student through the steps of `train`, or takes one that is trained already
calibration    runs the student on the calibration rows, and certifies a threshold
forecast       works out the speed-up and the cost that the cascade will have
registration   logs the cascade to MLflow
"""

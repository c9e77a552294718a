"""The job that makes a cascade. `job.py` has its steps in order, and each step has a file:

budget         divides "rows" between training and calibration, and refuses too few
teacher        opens the teacher, and checks that it chooses one label
sampling       draws the samples
labelling      has the scoring job label a sample with the teacher
student_rows   gives what the student reads of a labelled row, and what it learns
selection      chooses the training rows, partly by what a first student is unsure of
student        trains the student through the steps of `train`, or takes one that is trained already
calibration    runs the student on the calibration rows, and certifies a threshold
forecast       works out the speed-up and the cost that the cascade will have
registration   logs the cascade to MLflow
"""

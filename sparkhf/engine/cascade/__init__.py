"""A cascade: a small *student* answers the rows that it is sure of, and a large *teacher* answers the rest.

certification   chooses the confidence from which the student answers, so that agreement with the teacher is proven
record          what a registered cascade stores besides the student, and how that gives both models their settings
scorer          routes rows between the two
pyfunc          serves a cascade in MLflow, without Spark
"""

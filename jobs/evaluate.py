"""Measures a model on a labelled table: spark-submit jobs/evaluate.py --model MODEL --input TABLE"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])

"""Scores a Delta table: spark-submit jobs/infer.py --model MODEL --input TABLE --output TABLE"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["infer", *sys.argv[1:]])

"""Runs a hyperparameter search: spark-submit jobs/tune.py --model MODEL --input TABLE --search MAPPING"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["tune", *sys.argv[1:]])

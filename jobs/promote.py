"""Gives a model version an alias: spark-submit jobs/promote.py --model NAME [--version N]"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["promote", *sys.argv[1:]])

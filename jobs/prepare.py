"""Turns a dataset or files into Delta tables: spark-submit jobs/prepare.py --input SOURCE --output FOLDER"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])

"""Gives each query its nearest rows in an index: spark-submit jobs/retrieve.py --index TABLE --query TEXT"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["retrieve", *sys.argv[1:]])

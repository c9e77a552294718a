"""Makes a cascade of a small and a large model: spark-submit jobs/distill.py --model TEACHER --input TABLE"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["distill", *sys.argv[1:]])

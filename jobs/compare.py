"""Shows where two models differ: spark-submit jobs/compare.py --model MODEL --candidate MODEL --input TABLE"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])

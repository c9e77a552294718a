"""Fine-tunes and registers a model: spark-submit jobs/train.py --model MODEL --input TABLE --register NAME"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

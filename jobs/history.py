"""Shows what each run has published to a table: spark-submit jobs/history.py --output TABLE"""

import sys

from sparkhf.cli import main

if __name__ == "__main__":
    main(["history", *sys.argv[1:]])

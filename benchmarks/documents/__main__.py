"""Times a folder of documents to embeddings, and an exact search, each beside a peer. Also measures recall.

indexing:  PDF, HTML, DOCX and Markdown files, beside a hand-written pipeline with sentence-transformers
search:    queries against stored vectors, beside FAISS's flat index
recall:    SQuAD's questions against its passages, with and without a reranker
"""

import tempfile
from pathlib import Path

import sparkhf
from benchmarks import common, data
from benchmarks.documents import indexing, recall, search
from benchmarks.job_costs import SESSION

CASES = {"indexing": indexing, "search": search, "recall": recall}


def main():
    parser = common.make_parser("benchmarks.documents", __doc__)
    common.add_cases_argument(parser, CASES)
    parser.add_argument("--documents", type=int, default=2000, help="the number of files to index")
    parser.add_argument("--vectors", type=int, default=200_000, help="the number of rows to search")
    parser.add_argument("--queries", type=int, default=10_000, help="the number of queries to search them for")
    parser.add_argument("--questions", type=int, default=500, help="the number of questions to measure recall on")
    data.add_data_argument(parser, [file for case in CASES.values() for file in case.FILES])
    options = parser.parse_args()
    cases = [CASES[name] for name in common.selected_cases(parser, options, CASES)]
    data.require_files(parser, options.data, [file for case in cases for file in case.FILES])
    print(common.describe_machine())
    spark = sparkhf.spark_session(SESSION)
    for case in cases:
        with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as scratch:
            case.run(spark, Path(scratch), options)


if __name__ == "__main__":
    main()

"""What the scoring job does first if its input is *documents*: files to parse, or texts to cut into chunks.

A document gives the output one row, or one for each chunk. From there on, those rows are scored like any others.

- plan.py decides, once for a job, which column has the documents and which columns their rows get.
- stamps.py has the `document_key`, by which a run tells that the output still has a document as it is.
- pending.py finds the documents that changed.
- contents.py reads them, and keeps what it has parsed until the run has published.
- detector.py takes those two steps, and gives the changes for the documents' rows.
"""

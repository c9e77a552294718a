"""The job that turns a dataset or files into Delta tables, one for each split."""

"""The scoring job: it finds what changed, scores what has no result yet, and publishes in one commit.

Start with `ScoringRun` in run.py, which takes these steps in order:

1. Find the changes. changes.py says what those are. change_detector.py chooses between the input's log, in
   logged_changes.py, and a comparison of the tables, in comparison.py. stored_matches.py looks them up in the output.
2. Find the work. work.py picks the distinct inputs that have no result yet. A dry run ends after this step.
3. Score. on_udf.py scores with the pandas UDF, and on_ranks.py on a launcher's ranks. Both save their results in the
   staging table, staging.py.
4. Publish. publish.py writes the changes and their results to the output, laid out as storage.py says.

The other files serve all steps:

- job.py is the entry point. It opens the input and the model, and starts a run.
- stream.py starts another run whenever the input changes.
- layout.py defines the output's columns, and the hashes by which rows and results are matched.
- record.py has what a commit tells the next run, and decides whether that run can build on it.
- guards.py has the checks that stop a run before it harms the output.
- outcome.py holds the counts of a run, and summary.py the result that the user gets.
"""

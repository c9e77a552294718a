"""The scoring job: it finds what changed, scores what has no result yet, and publishes in one commit.

Start with `ScoringRun` in run.py, which takes these steps in order:

1. Find the changes. changes.py says what those are. change_detector.py chooses between the input's log, in
   logged_changes.py, and a comparison of the tables, in comparison.py. stored_matches.py looks them up in the output.
2. Find the work. work.py picks the distinct inputs that have no result yet. A dry run only times a sample of them.
3. Score. on_udf.py scores with the pandas UDF, and on_ranks.py on a launcher's ranks. Both save their results in a
   staging table, staging.py. prediction_run.py takes one prediction through steps 2 and 3.
4. Publish. filling.py joins the changes with their results, and publish.py writes them as storage.py says.
5. Finish. finishing.py clears up and counts, and describing.py shows in SQL what made each column.

The other files serve all steps:

- job.py is the entry point. It opens the input and the models of predictions.py, and starts a run.
- stream.py starts another run whenever the input changes, and races.py says when one that was overtaken starts again.
- documents/ parses files and cuts texts into chunks, as a part of step 1.
- description.py is what the output says of its columns, and sharing.py decides which of them stay.
- layout.py defines the output's columns, with prediction_layout.py, other_predictions.py and dependencies.py.
- hashing.py has the hashes by which rows and results are matched.
- record.py has what a commit tells the next run, and decides whether that run can build on it.
- guards.py has the checks that stop a run before it harms the output.
- outcome.py holds the counts of a run, and summary.py the result that the user gets.
- run_counts.py, label_shares.py, history_rows.py and run_log.py record what each run did.
"""

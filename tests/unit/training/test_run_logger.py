"""A job's next attempt ends the MLflow runs that a killed one left open."""

from sparkhf.tracking.run_logger import start_run


def test_a_nested_run_that_was_left_open_is_ended_by_the_next_attempt_at_its_job(mlflow):
    with start_run(None, key="0a") as first_attempt:
        never_left = first_attempt.nested("first student")
        nested_id = never_left.__enter__().run_id

    with start_run(None, key="0b"):
        assert mlflow.get_run(nested_id).info.status == "RUNNING"
    with start_run(None, key="0a"):
        assert mlflow.get_run(nested_id).info.status == "KILLED"

"""What the job that makes a cascade returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DistillSummary:
    """The result of `sparkhf.distill`. Every agreement in it is with the teacher's labels, and is no accuracy.

    Attributes:
        model_uri: Where the cascade is in MLflow. Give it to `predict_udf` or `score_table`.
        version: The new version of the registered model, if "register" was given.
        run_id: The MLflow run.
        student_share: The share of the calibration rows that the student answers.
        agreement: The share of them for which the cascade gives the teacher's label.
        agreement_bound: What that share is at least, with "confidence", among all rows like the sample. It is never
            below the setting "agreement".
        label_bounds: The same among the rows of each label in "per_label".
        student_agreement: The share of the calibration rows for which the student alone gives the teacher's label.
        threshold: The student's probability for its label from which it answers a row.
        curve: The "threshold", "student_share", "agreement" and "agreement_bound" at other thresholds, the strictest
            first. They show what another "agreement" would give, and are not certified.
        label_shares: For each of the teacher's labels, its share of the calibration rows.
        expected_speedup: How many times as fast as the teacher alone the cascade should score, on this cluster.
        expected_cost: For "teacher" and for "cascade", the "seconds" and the teacher's "tokens" that a million distinct
            inputs should take.
        break_even_rows: The number of distinct inputs from which the cascade has saved the time that it takes to make,
            with no label at hand. It is None if it saves none. All three are None if the history of the table of
            labels no longer has the teacher's time.
        training_rows: The distinct inputs that the student was trained and validated on.
        calibration_rows: The rows that were drawn to calibrate it, and that the teacher has labelled.
        paid_rows: The inputs that the teacher ran on. It is at most "rows", and leaves out those with a stored label.
        teacher: The teacher's hub id and commit, its registered version, its folder, or its name at the endpoint.
        student: The same for the model that the student started from.
        teacher_labels: The table that keeps the teacher's labels.
        seconds: The time of the whole job.
        warnings: The warnings that were logged.
    """

    model_uri: str
    version: int | None
    run_id: str
    student_share: float
    agreement: float
    agreement_bound: float
    label_bounds: dict[str, float]
    student_agreement: float
    threshold: float
    curve: list[dict[str, float]]
    label_shares: dict[str, float]
    expected_speedup: float | None
    expected_cost: dict[str, dict[str, int]] | None
    break_even_rows: int | None
    training_rows: int
    calibration_rows: int
    paid_rows: int
    teacher: str
    student: str
    teacher_labels: str
    seconds: float
    warnings: list[str]

"""One pass through `distill` and a cascade's audited job, for the other stacks and kinds of session."""

import numpy as np
import pytest

import sparkhf
from tests.helpers.cascades import imitate, make_texts
from tests.helpers.reference import plain_scores, singles


def check_cascade(spark, tiny, folder, labels, output, **training):
    texts = make_texts(150)
    table = spark.createDataFrame(list(enumerate(texts)), "id long, text string")
    student = imitate(tiny.make(), folder / "student")
    run = sparkhf.distill(tiny.make(), input=table, student=student, rows=400, teacher_labels=labels, **training)
    summary = sparkhf.score_table(run.model_uri, input=table, output=output, key="id", audit=1)
    stored = spark.read.format("delta")
    rows = stored.table(output) if isinstance(output, str) else stored.load(str(output))
    given, answered_by = np.array(rows.orderBy("id").select("prediction.label", "prediction.answered_by").collect()).T
    by_teacher = [next(iter(scores)) for scores in plain_scores(tiny.make(), singles(texts))]
    assert summary.audit_agreement == pytest.approx(np.mean(given == by_teacher)) and summary.audit_agreement >= 0.95
    assert 0 < summary.audited == np.sum(answered_by == "student") < 150

"""Delta tables in tests."""

from delta.tables import DeltaTable

from tests.helpers.reference import assert_same_scores, plain_scores, singles


def save(frame, path, feed=False, mode="error"):
    """Writes a Delta table of one file, with a change data feed if `feed` is true, and returns its path."""
    writer = frame.coalesce(1).write.format("delta").mode(mode)
    (writer.option("delta.enableChangeDataFeed", "true") if feed else writer).save(str(path))
    return path


def save_with_column_mapping(frame, path, feed):
    """Writes a Delta table with column mapping, and returns its path.

    This takes two commits, since Delta refuses one that writes rows and turns on both mapping and the feed.
    """
    save(frame, path, feed)
    edit(frame.sparkSession, path, "ALTER TABLE {t} SET TBLPROPERTIES (delta.columnMapping.mode = 'name')")
    return path


def read(spark, path, **options):
    return spark.read.format("delta").options(**options).load(str(path))


def history(spark, path):
    """Returns a Delta table's commits, the oldest first."""
    return DeltaTable.forPath(spark, str(path)).history().orderBy("version").collect()


def writes(spark, path):
    """Returns a Delta table's commits without those by which sparkhf only describes it."""
    return [commit for commit in history(spark, path) if not _only_describes(commit)]


def _only_describes(commit):
    parameters = commit.operationParameters
    sets_record = commit.operation == "SET TBLPROPERTIES" and "sparkhf.record" in parameters["properties"]
    sets_comment = commit.operation == "CHANGE COLUMN" and "sparkhf: " in parameters["column"]
    return sets_record or sets_comment or "only_describes" in (commit.userMetadata or "")


def edit(spark, path, *statements):
    """Runs SQL statements in which `{t}` stands for the Delta table at the path."""
    for statement in statements:
        spark.sql(statement.format(t=f"delta.`{path}`"))


def reviews(spark, rows=30):
    """Returns a DataFrame of ids, texts and stars. The texts repeat after 20 rows."""
    return spark.range(rows).selectExpr("id", "concat('film ', id % 20) AS text", "cast(id % 3 AS int) AS stars")


def assert_in_step(spark, model, source, output):
    """Asserts that the output has the input's rows, each with the plain model's answer."""
    expected = source.collect()
    got = read(spark, output).select(*source.columns, "prediction").collect()
    assert sorted(map(repr, map(tuple, expected))) == sorted(repr(row[:-1]) for row in got)
    scored = [row for row in got if row.text is not None]
    assert_same_scores(
        [row.prediction.asDict() for row in scored], plain_scores(model, singles(r.text for r in scored))
    )
    assert all(set(row.prediction) == {None} for row in got if row.text is None)


def assert_counts_match(spark, summary):
    """Asserts that a run's summary has the counts of the whole output, which the job works out without reading it."""
    results = [row.prediction for row in read(spark, summary.output).select("prediction").collect()]
    counts = (len(results), sum(bool(each.truncated) for each in results), sum(bool(each.error) for each in results))
    assert (summary.rows, summary.truncated, summary.errors) == counts

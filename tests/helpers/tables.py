"""Delta tables in tests."""

from delta.tables import DeltaTable


def save(frame, path, feed=False, mode="error"):
    writer = frame.coalesce(1).write.format("delta").mode(mode)
    (writer.option("delta.enableChangeDataFeed", "true") if feed else writer).save(str(path))
    return path


def read(spark, path, **options):
    return spark.read.format("delta").options(**options).load(str(path))


def history(spark, path):
    return DeltaTable.forPath(spark, str(path)).history().orderBy("version").collect()


def edit(spark, path, *statements):
    for statement in statements:
        spark.sql(statement.format(t=f"delta.`{path}`"))

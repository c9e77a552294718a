"""Random changes to a scoring job's input and output, of the kinds that the users of Delta tables make."""

import shutil
from contextlib import suppress

from pyspark.errors import PySparkException

from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.output import LISTING_PARALLELISM, RETENTION_CHECK
from tests.helpers.spark.tables import edit, history, read, save, save_with_column_mapping
from tests.helpers.tiny import WORDS


class TableChanges:
    """Each public method makes one change, with values from `chance`. The input always keeps its id and text."""

    def __init__(self, spark, source, output, chance, keyed, feed, mapped):
        self.spark = spark
        self.source = source
        self.output = output
        self.chance = chance
        self.keyed = keyed
        self.feed = feed
        self.mapped = mapped
        self.next_id = 1000
        self.backup = shutil.copytree(source, source.with_name("backup"))
        # For each table, the first version whose files no VACUUM has removed.
        self.restorable_from = {table: self._first_version(table) for table in (source, output)}

    def insert_rows(self):
        self.next_id += 2
        second_id = self.next_id + 1 if self.keyed else self.next_id
        rows = f"({self.next_id}, {self._text()}), ({second_id}, {self._text()})"
        edit(self.spark, self.source, f"INSERT INTO {{t}} (id, text) VALUES {rows}")

    def update_texts(self):
        edit(self.spark, self.source, f"UPDATE {{t}} SET text = {self._text()} WHERE {self._some_rows()}")

    def delete_rows(self):
        edit(self.spark, self.source, f"DELETE FROM {{t}} WHERE {self._some_rows()}")

    def add_column(self):
        name = next(name for name in (f"tag{number}" for number in range(99)) if name not in self._other_columns())
        edit(self.spark, self.source, f"ALTER TABLE {{t}} ADD COLUMN {name} int", f"UPDATE {{t}} SET {name} = id % 4")

    def drop_column(self):
        for name in self._other_columns()[-1:]:
            edit(self.spark, self.source, f"ALTER TABLE {{t}} DROP COLUMN {name}")

    def drop_and_add_column(self):
        for name in self._other_columns()[:1]:
            edit(self.spark, self.source, f"ALTER TABLE {{t}} DROP COLUMN {name}")
            edit(self.spark, self.source, f"ALTER TABLE {{t}} ADD COLUMN {name} int")

    def swap_column_names(self):
        if len(names := self._other_columns()) > 1:
            for old, new in ((names[0], "spare"), (names[1], names[0]), ("spare", names[1])):
                edit(self.spark, self.source, f"ALTER TABLE {{t}} RENAME COLUMN {old} TO {new}")

    def update_with_the_feed_off(self):
        switch = "ALTER TABLE {{t}} SET TBLPROPERTIES (delta.enableChangeDataFeed = {})"
        edit(self.spark, self.source, switch.format(False))
        self.update_texts()
        edit(self.spark, self.source, switch.format(self.feed))

    def restore_input(self):
        self._restore(self.source)

    def optimize_input(self):
        edit(self.spark, self.source, "OPTIMIZE {t}")

    def vacuum_input(self):
        self._vacuum(self.source)

    def recreate_input(self):
        rows = read(self.spark, self.source).where(f"NOT {self._some_rows()}")
        write = save_with_column_mapping if self.mapped else save
        self._replace_input(write(rows, self.source.with_name("recreated"), self.feed))

    def put_input_back_from_backup(self):
        self._replace_input(shutil.copytree(self.backup, self.source.with_name("copy")))

    def delete_output_rows(self):
        if self.output.exists():
            edit(self.spark, self.output, f"DELETE FROM {{t}} WHERE {self._some_rows()}")

    def update_output_rows(self):
        if self.output.exists():
            edit(self.spark, self.output, f"UPDATE {{t}} SET text = 'edited' WHERE {self._some_rows()}")

    def set_output_property(self):
        if self.output.exists():
            edit(self.spark, self.output, f"ALTER TABLE {{t}} SET TBLPROPERTIES (team = {self.chance.randrange(9)})")

    def restore_output(self):
        if self.output.exists():
            self._restore(self.output)

    def optimize_output(self):
        if self.output.exists():
            edit(self.spark, self.output, "OPTIMIZE {t}")

    def vacuum_output(self):
        if self.output.exists():
            self._vacuum(self.output)

    def remove_output(self):
        shutil.rmtree(self.output, ignore_errors=True)
        self._forget(self.output)

    def _text(self):
        return self.chance.choice(
            ["NULL", "'film 3'", "repeat('film ', 600)", f"'{' '.join(self.chance.sample(WORDS, 3))}'"]
        )

    def _some_rows(self):
        return f"id % 7 = {self.chance.randrange(7)}"

    def _other_columns(self):
        return [name for name in read(self.spark, self.source).columns if name not in ("id", "text")]

    def _restore(self, table):
        version = self.chance.randint(self.restorable_from[table], history(self.spark, table)[-1].version)
        # Delta refuses to restore across some changes of columns. The table is then as it was.
        with suppress(PySparkException):
            edit(self.spark, table, f"RESTORE TABLE {{t}} TO VERSION AS OF {version}")

    def _vacuum(self, table):
        with override_conf(self.spark, RETENTION_CHECK, "false"), override_conf(self.spark, LISTING_PARALLELISM, "2"):
            edit(self.spark, table, "VACUUM {t} RETAIN 0 HOURS")
        self.restorable_from[table] = history(self.spark, table)[-1].version

    def _replace_input(self, folder):
        shutil.rmtree(self.source)
        folder.rename(self.source)
        self._forget(self.source)

    def _first_version(self, table):
        """The input's version 0 has no column mapping, without which no column can be dropped or renamed."""
        return 1 if table == self.source and self.mapped else 0

    def _forget(self, table):
        self.restorable_from[table] = self._first_version(table)
        self.spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()


CHANGES = [name for name in vars(TableChanges) if not name.startswith("_")]
CHANGES_OF_MAPPED_COLUMNS = ["drop_column", "drop_and_add_column", "swap_column_names"]

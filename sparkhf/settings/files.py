"""The settings for reading CSV files, which the jobs infer and prepare share."""

from pydantic import Field

from sparkhf.settings.base import Names, Settings


class CsvSettings(Settings):
    """What a user can say about CSV files whose layout sparkhf does not find by itself."""

    header: Names = Field([], description="the column names, for CSV files that have no header line")
    delimiter: str | None = Field(
        None, description="the delimiter of CSV files; by default it is found among comma, semicolon, pipe and tab"
    )
    encoding: str | None = Field(
        None, description="the encoding of CSV files; by default it is found among utf-8, utf-16 and cp1252"
    )
    quoting: bool | None = Field(
        None,
        description="whether a double quote at the start of a cell in a CSV file opens a quoted cell; by default it "
        "does, except in a TSV file that has a row on each line without that",
    )

    @property
    def given_csv_settings(self) -> list[str]:
        """The names of the settings of this class that have a value."""
        return [name for name in CsvSettings.model_fields if getattr(self, name) not in (None, "", [])]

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

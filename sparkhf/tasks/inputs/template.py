"""The option "template", which makes one text of several columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sparkhf.errors import UsageError

# This matches a column's name in braces. Any other brace is text, so that a template can show JSON.
PLACEHOLDER = re.compile(r"\{([^\W\d][\w.]*(?: \w+)*)\}")
# This matches a name with spaces inside its braces, as Jinja allows.
SPACED_PLACEHOLDER = re.compile(r"\{( +[^\W\d][\w.]* *|[^\W\d][\w.]* +)\}")
# Training writes the template of a task that does not generate into this entry of the model's config.
TEMPLATE_ENTRY = "sparkhf_template"

Cell = str | bytes | None


def template_columns(template: str) -> tuple[str, ...]:
    """Returns the columns that a template names, in the order of their first use. Raises UsageError if it has none."""
    if not isinstance(template, str):
        raise UsageError('"template" must be text. In YAML, put it in quotes, as in "{subject}: {body}".')
    names = tuple(dict.fromkeys(PLACEHOLDER.findall(template)))
    if not names:
        raise UsageError('"template" names no column. Put a name in braces, as in "Is this spam? {text}".')
    return names


@dataclass(frozen=True)
class Template:
    """The template of a task that does not generate. It is filled before the task sees the row.

    A generation task fills its own, since it cuts long values and keeps the instructions around them whole.
    """

    text: str

    def __post_init__(self) -> None:
        template_columns(self.text)  # This refuses what is no template at all.
        if spaced := SPACED_PLACEHOLDER.search(self.text):
            name = spaced[0].strip("{ }")
            raise UsageError(
                f'"template" has {spaced[0]}, which names no column. Write it without the spaces, as {{{name}}}.'
            )

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The columns that it names, in the order of their first use."""
        return template_columns(self.text)

    @cached_property
    def parts(self) -> list[bytes | int]:
        """Its literal texts, and between them the index in `names` of each column that goes there."""
        literals_and_names = enumerate(PLACEHOLDER.split(self.text))
        return [self.names.index(part) if index % 2 else part.encode() for index, part in literals_and_names if part]

    def fill(self, row: Sequence[Cell]) -> tuple[Cell, ...]:
        """Returns the row with one text in place of its last cells, which are those of `names`.

        A null counts as an empty text. If all are null, so is the text. `sparkhf.spark.io.cells` does the same in SQL.
        """
        first_cells = row[: -len(self.names)]
        cells = row[-len(self.names) :]
        if all(cell is None for cell in cells):
            return (*first_cells, None)
        values = [cell.encode() if isinstance(cell, str) else cell or b"" for cell in cells]
        return (*first_cells, b"".join(values[part] if isinstance(part, int) else part for part in self.parts))

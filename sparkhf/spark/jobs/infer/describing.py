"""Shows the output's description where SQL looks for it: in the columns' comments, and in a table property."""

import json
from collections.abc import Mapping
from typing import Any

from sparkhf.spark.io.columns import in_backticks
from sparkhf.spark.io.commits import Commit
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.record_property import has_record_property, write_record_property, writes_record_property
from sparkhf.spark.jobs.infer.description import key_column_name
from sparkhf.spark.jobs.infer.hashing import FINGERPRINT_DIGITS

# A comment that starts otherwise is someone's own, and stays.
COMMENT_PREFIX = "sparkhf: "
# A record with this entry is of a commit that wrote no rows, only to carry a new description.
ONLY_DESCRIBES = "only_describes"


def column_comments(record: Mapping[str, Any]) -> dict[str, str]:
    """Returns a comment for each prediction in a record, by its column's name or, if it is flattened, its key's."""
    comments = {}
    for name, entry in record["predictions"].items():
        facts = {fact: entry[fact] for fact in ("model", "task", "column", "where", "options") if entry[fact]}
        facts["fingerprint"] = entry["fingerprint"][:FINGERPRINT_DIGITS]
        # Spark would take "${" for the start of a variable.
        text = json.dumps(facts, ensure_ascii=False).replace("${", "\\u0024{")
        comments[name if entry["result_columns"] == [name] else key_column_name(name)] = COMMENT_PREFIX + text
    return comments


def describe_for_sql(output: Output, record: Mapping[str, Any]) -> None:
    """Brings the comments and the property up to date with the table's last record, each in a commit if it differs."""
    if has_record_property(output, record):
        return
    schema = output.load().schema
    for name, comment in column_comments(record).items():
        present = schema[name].metadata.get("comment") or COMMENT_PREFIX
        if present != comment and present.startswith(COMMENT_PREFIX):
            literal = comment.replace("\\", "\\\\").replace("'", "\\'")
            output.run_sql("ALTER TABLE", f"ALTER COLUMN {in_backticks(name)} COMMENT '{literal}'")
    # The property comes last, since it tells the next run that the comments are right.
    write_record_property(output, record)


def only_describes(commit: Commit) -> bool:
    """Returns whether sparkhf made this commit for the table's description alone."""
    writes_comment = commit.operation == "CHANGE COLUMN" and COMMENT_PREFIX in commit.parameters.get("column", "")
    return writes_comment or writes_record_property(commit) or ONLY_DESCRIBES in (commit.record or {})

"""Turns a CSV file of labelled texts into Delta tables for training and validation."""

from pathlib import Path

import sparkhf

lines = ["text,label"]
for number in range(10):
    lines.append(f"You have won prize number {number}!,spam")
    lines.append(f"The meeting has moved to room {number}.,ham")
Path("mail.csv").write_text("\n".join(lines))

summary = sparkhf.prepare("mail.csv", output="./mail", validation_fraction=0.2)
print(summary.tables, summary.rows, summary.labels)

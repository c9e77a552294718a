"""Reads and writes tables: their names, columns and history, and the checks on a job's output."""

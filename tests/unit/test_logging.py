"""Messages go through the logger "sparkhf", and show once on the console however the application sets logging up."""

import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys
{setup}
from sparkhf.log import log_warnings, logger
logger.info("100% done")
log_warnings(["mind the gap", "mind the gap"])
"""
DEFAULT = "100% done\nWarning: mind the gap\n"


@pytest.mark.parametrize(
    ("setup", "stderr", "stdout"),
    [
        ("", DEFAULT, ""),
        ("logging.getLogger('sparkhf').setLevel('WARNING')", "Warning: mind the gap\n", ""),
        ("logging.basicConfig()", "INFO:sparkhf:100% done\nWARNING:sparkhf:mind the gap\n", ""),
        ("logging.basicConfig(stream=sys.stdout, format='%(message)s')", "", "100% done\nmind the gap\n"),
    ],
)
def test_each_message_shows_once(setup, stderr, stdout):
    finished = subprocess.run([sys.executable, "-c", PROGRAM.format(setup=setup)], capture_output=True, text=True)
    assert (finished.stderr, finished.stdout) == (stderr, stdout)


def test_log_file_gets_the_messages_that_the_console_shows(tmp_path):
    program = PROGRAM.format(setup="logging.basicConfig(filename='job.log')")
    finished = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert finished.stderr == DEFAULT
    assert (tmp_path / "job.log").read_text() == "INFO:sparkhf:100% done\nWARNING:sparkhf:mind the gap\n"

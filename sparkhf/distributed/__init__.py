"""The processes (ranks) that a launcher starts: their supervisors, process groups and gradient exchange."""

"""Reads what a table's cell holds: files, images, audio, tags, and windows over a long text."""

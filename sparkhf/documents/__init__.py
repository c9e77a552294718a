"""Turns files into text, and text into chunks that fit a model. All of it runs on the executors.

parsing.py is the entry point for files, and chunking.py for text.
"""

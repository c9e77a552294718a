"""The public functions as an editor and `help()` show them, with every setting as a typed keyword parameter.

The parameters and the "Args" sections are written from the pydantic fields in `sparkhf.settings`, by `make api`. Change
a field there, and not here. The rest of each docstring is written by hand.
"""

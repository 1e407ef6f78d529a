"""Rows in, the job, rows out. It prints nothing, exits nothing and handles no signals."""

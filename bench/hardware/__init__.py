"""Everything that needs a GPU, in order of worth, for a machine that is offline and lent for minutes.

The parent process needs only the standard library. Each step is a module that a `Worker` runs.
"""

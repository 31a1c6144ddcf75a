"""Tests of the two promises that every release makes to the users of earlier ones.

1. A program written against a release's functions, classes, arguments or flags keeps working.
2. What a release stored opens whole. Only a compiled binary may go stale and be rebuilt.

`releases/<commit>/` holds what `record.py` wrote down about each release. If a test here fails,
fix the code: a recording is never edited. The tests use only the public API and the command line,
so that they hold across any rearrangement of the package.
"""

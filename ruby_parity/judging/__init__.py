"""Compares the two sides' outcomes, with each other and with the ledger, and words the report.

It may import running/ and reading/, and reaches processes and recordings only through them.
"""

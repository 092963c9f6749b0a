"""The forms that a row may have: its columns, its messages, and text, pairs or labels among them.

It knows neither files nor tokens.
"""

"""Saved runs, whose format docs/saving.md describes.

It is the only part of a step that touches the disk.
"""

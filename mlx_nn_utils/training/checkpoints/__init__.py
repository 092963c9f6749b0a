"""Saved runs, whose format docs/reference/formats.md describes.

It is the only part of a step that touches the disk.
"""

"""The Python state that a call reads: finding it, winding it back, comparing it, repeating writes.

It writes to users' objects only to undo or repeat a change, and builds no operations.
"""

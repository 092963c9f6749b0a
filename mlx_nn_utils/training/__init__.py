"""The train step and its parts."""

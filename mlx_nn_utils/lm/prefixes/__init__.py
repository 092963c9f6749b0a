"""Computing once what rows start with: a prompt, or a prefix such as a system prompt.

It hooks a model's blocks for the length of one pass, and hands their caches on to each row.
"""

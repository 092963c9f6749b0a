"""Buckets, the averager, the check that ranks agree, and sharding, all on ``mx.distributed``.

It works on trees of arrays, and knows no model.
"""

"""Averaging and sharding over ``mx.distributed``."""

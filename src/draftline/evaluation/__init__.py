"""Measures stored drafters: their acceptance length, with chains and with trees."""

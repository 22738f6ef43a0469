"""Regeneration replaces a data set's responses with those that the target writes itself."""

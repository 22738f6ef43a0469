"""This package turns data files into documents, and chooses the order in which they are trained on."""

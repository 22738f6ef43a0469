"""From data files to documents, and the order in which they are trained on."""

"""This package holds what one training worker does. `draftline.launch` starts and supervises the workers."""

"""What one training worker does. `draftline.launch` starts and supervises the workers."""

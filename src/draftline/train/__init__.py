"""The trainer: a launcher that prepares and supervises, and the workers that learn."""

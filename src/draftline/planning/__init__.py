"""`draftline plan` uses the measured costs of a short run to estimate a job's hours and to find faster settings."""

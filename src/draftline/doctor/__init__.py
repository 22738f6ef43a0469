"""`draftline doctor`: whether this machine can run this job, found out before any model loads."""

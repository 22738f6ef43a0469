"""`draftline doctor` checks that this machine can run a job, before any model is loaded."""

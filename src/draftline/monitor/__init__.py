"""Looking at a run from outside, through its folder alone."""

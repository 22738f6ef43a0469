"""From a checkpoint to a drafter that can be published."""

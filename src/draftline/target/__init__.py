"""What a target checkpoint is: its config, its layers and the weights that a drafter shares."""

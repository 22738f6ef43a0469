"""The drafter: anchors, attention, forward pass, loss, and its stored form."""

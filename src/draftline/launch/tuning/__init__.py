"""`draftline tune` goes round the loop: it trains on recorded traffic, swaps the drafter in, and watches it."""

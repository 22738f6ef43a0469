"""`draftline plan` estimates a job's hours and finds faster settings, from a short run or from a card's name."""

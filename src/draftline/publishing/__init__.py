"""Turns a checkpoint into a drafter that others can use: its export, its model card and its upload to the Hub."""

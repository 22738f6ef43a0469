"""The part of the Makefile's run targets that understands configs and runs. scripts/stack.sh calls it."""

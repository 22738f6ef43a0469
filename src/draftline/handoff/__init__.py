"""Getting states from the server to the trainer: the protocol's client, the shared folder and its quota."""

class CommandError(Exception):
    """A failure that one line explains, and that every rank meets alike."""

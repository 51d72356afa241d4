"""The error of a command that cannot start. It stands alone so that the CLI can import it without gRPC."""


class SetupError(Exception):
    """A bad config, a missing model, a taken port: shown as one line that names the fix, with no traceback."""

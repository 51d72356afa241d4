"""What every HTTP API shares: the routes, the checks on callers, and the sending of answers."""

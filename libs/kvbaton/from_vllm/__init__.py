"""vLLM's flags: those that are other spellings of our keys, and what to do in place of the rest.

Nothing here imports the config's schema, so that the command line can be read before pydantic has loaded.
"""

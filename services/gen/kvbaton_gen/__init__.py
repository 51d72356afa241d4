"""The gen worker: takes over prefilled prompts, and decodes."""

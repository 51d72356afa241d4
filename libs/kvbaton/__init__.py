"""A disaggregated LLM server whose split cannot be seen in the answer."""

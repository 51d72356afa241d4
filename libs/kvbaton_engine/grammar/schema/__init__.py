"""JSON Schema, brought down to a plain form: `document` reads it, `shapes` solves it and `plain` writes it out."""

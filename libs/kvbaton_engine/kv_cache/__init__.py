"""KV blocks: who holds them, where their bytes lie, and when they can be reused."""

"""The ctx worker: prefills prompts, and leases their KV to gen workers."""

# Fixed addresses, so that each role can be started alone. docs/deploy.md has the commands.
model: HuggingFaceTB/SmolLM2-360M-Instruct

context_servers:
  urls: [127.0.0.1:8001]

generation_servers:
  urls: [127.0.0.1:8002]

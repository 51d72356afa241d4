apiVersion: v2
name: kvbaton
description: A disaggregated LLM server whose split cannot be seen in the answer
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars, and preStop hooks that sleep.
kubeVersion: ">=1.30.0-0"

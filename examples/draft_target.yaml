# A small model drafts for a large one that has the same vocabulary.
#   kvbaton serve -c examples/draft_target.yaml
model: HuggingFaceTB/SmolLM2-1.7B-Instruct

speculative_config:
  decoding_type: DraftTarget
  speculative_model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_draft_len: 4

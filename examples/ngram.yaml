# Drafts by looking the last few tokens up in the prompt and the output. Needs no second model.
#   kvbaton serve -c examples/ngram.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct

speculative_config:
  decoding_type: NGram
  max_draft_len: 4
  max_matching_ngram_size: 4

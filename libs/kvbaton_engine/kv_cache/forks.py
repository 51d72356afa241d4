"""The positions at which later prompts are likely to branch off from this one.

A recurrent state or a sliding window lets a prompt be resumed only at the positions for which it was kept. Keeping it
for all would cost more than the KV of full attention does, so these positions are chosen.
"""

# A chat template may rewrite a prompt's last few tokens in the next turn, as when it drops an opening `<think>`.
REWRITTEN_TOKENS = 8
# A long text is often sent again with another question after it.
LONG_TEXT_TOKENS, QUESTION_TOKENS = 2048, 512


def likely_forks(length: int, start: int, shared: int, tokens_per_block: int) -> list[int]:
    """The positions to keep, the likeliest first. Each ends a block, and is past `start`, where the prefill begins.

    `shared` is the length of the prefix that this prompt has in common with an earlier one, such as a system prompt.
    """
    next_turn, shared, question = (
        position // tokens_per_block * tokens_per_block
        for position in (length - REWRITTEN_TOKENS, shared, length - QUESTION_TOKENS)
    )
    forks = [next_turn] if next_turn > start else []
    # A shared prefix that ends closer to `start` than this is only the previous turn, with its last tokens rewritten.
    if start + REWRITTEN_TOKENS + tokens_per_block <= shared < next_turn:
        forks.append(shared)
    if max(start, shared) + LONG_TEXT_TOKENS <= question < next_turn:
        forks.append(question)
    return forks

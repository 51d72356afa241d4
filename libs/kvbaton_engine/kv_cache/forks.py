"""Where later prompts are likely to part from this one.

A recurrent state or a sliding window lets a prompt be resumed only at the positions for which it was kept. Keeping it
for all would cost more than the KV of full attention does, so these positions are chosen.
"""

# A chat template may rewrite a prompt's last few tokens in the next turn, as when it drops an opening `<think>`.
REWRITTEN_TOKENS = 8
# A long text is often sent again with another question after it.
LONG_TEXT_TOKENS, QUESTION_TOKENS = 2048, 512


def likely_forks(length: int, start: int, shared: int, tokens_per_block: int) -> list[int]:
    """The likeliest first. Each is at the end of a block, and past `start`, from where the prompt is computed.

    `shared` is where an earlier prompt parted from this one, as after a system prompt.
    """
    next_turn, shared, question = (
        position // tokens_per_block * tokens_per_block
        for position in (length - REWRITTEN_TOKENS, shared, length - QUESTION_TOKENS)
    )
    forks = [next_turn] if next_turn > start else []
    # Any nearer to the start than this, and it was only the last turn's rewritten end.
    if start + REWRITTEN_TOKENS + tokens_per_block <= shared < next_turn:
        forks.append(shared)
    if max(start, shared) + LONG_TEXT_TOKENS <= question < next_turn:
        forks.append(question)
    return forks

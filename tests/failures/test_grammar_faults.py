"""A grammar's process may be slow, or be killed, and no answer changes."""

import psutil

from support.answers import ask, fold, stream
from support.cluster import is_alive, wait_until
from support.traps import frozen

LETTERS = {"guided_regex": "[a-z ]+", "max_tokens": 40, "min_tokens": 40, "temperature": 1, "seed": 3, "n": 2}


def catch(pair, traps, prompt):
    """Starts a constrained stream that gen holds at its tenth token. Returns it, and its job's grammar process."""
    traps.set("gen", len(prompt) + 10)
    chunks = stream(pair, prompt, **LETTERS)
    first = next(chunks)
    gen = psutil.Process(traps.sprung("gen"))
    (job,) = wait_until(lambda: [job for root in gen.children() for each in root.children() for job in each.children()])
    return first, chunks, job


def test_other_streams_go_on_while_a_mask_is_slow(pair, traps, tiny_plain, fresh):
    first, chunks, job = catch(pair, traps, fresh(20))
    with frozen(job.pid):
        traps.release()
        for fields in ({"max_tokens": 40}, LETTERS):
            assert ask(pair, fresh(9), **fields) == ask(tiny_plain, fresh(9), **fields)
    assert fold([first, *chunks]) == ask(tiny_plain, fresh(20), **LETTERS)


def test_a_slow_mask_is_stopped_when_its_client_leaves(pair, traps, fresh):
    _, chunks, job = catch(pair, traps, fresh(20))
    with frozen(job.pid):
        traps.release()
        chunks.close()
        wait_until(lambda: not is_alive(job), "the job's grammar process to end")


def test_an_answer_survives_the_loss_of_its_grammar_process(pair, traps, tiny_plain, fresh):
    first, chunks, job = catch(pair, traps, fresh(20))
    job.kill()
    traps.release()
    assert fold([first, *chunks]) == ask(tiny_plain, fresh(20), **LETTERS)


def test_grammar_processes_end_with_their_worker(pair, traps, fresh):
    _, chunks, job = catch(pair, traps, fresh(20))
    family = psutil.Process(pair.pid("gen-0")).children(recursive=True)
    with frozen(job.pid):
        pair.kill("gen-0")
        wait_until(lambda: not any(map(is_alive, family)), "its grammar processes to end")
    chunks.close()
    pair.mend()

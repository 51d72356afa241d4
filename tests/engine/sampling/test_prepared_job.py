import tracemalloc
from array import array

from hypothesis import given
from hypothesis import strategies as st

from kvbaton.v1.job_pb2 import Choice
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob, Tokens
from support.toy import VOCABULARY, toy_job

some = st.lists(st.integers(0, 99), max_size=6)
bound = st.none() | st.integers(-14, 14)


@given(some, some, bound, bound)
def test_tokens_read_as_one_list(prompt, output, start, stop):
    tokens, both = Tokens(array("i", prompt)), prompt + output
    tokens.output += output
    assert (list(tokens), len(tokens), tokens[start:stop]) == (both, len(both), both[start:stop])
    assert [tokens[i] for i in range(-len(both), len(both))] == both + both


def test_a_choice_keeps_no_copy_of_its_prompt():
    job = toy_job(range(8000), 4)
    job.sampling.repetition_penalty = 1.2
    prepared = PreparedJob(job, VOCABULARY)
    tracemalloc.start()
    answers = [Answer(prepared, Choice(index=index)) for index in range(128)]
    for answer in answers:
        answer.commit(3)
        assert len(answer.draws(0)[0].seen) == 8000
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / len(answers) < 4000

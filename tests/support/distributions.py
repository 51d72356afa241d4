"""Whether sampled outputs follow the distribution that a plain worker's scores give."""

from itertools import product

import numpy as np
from scipy.stats import chisquare


def exact_distribution(reference, prompt, bias, length):
    """Each output's probability, where `bias` is so large that only its tokens are sampled."""
    outputs = list(product(bias, repeat=length))
    request = {"prompt": [[*prompt, *output] for output in outputs], "echo": True, "logprobs": 0, "max_tokens": 0}
    choices = reference.http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    weight = {}
    for output, choice in zip(outputs, choices, strict=True):
        for at, logprob in enumerate(choice["logprobs"]["token_logprobs"][-length:]):
            weight[output[: at + 1]] = np.exp(logprob + bias[output[at]])

    def chance(prefix):
        return weight[prefix] / sum(weight[*prefix[:-1], token] for token in bias)

    return {output: np.prod([chance(output[: at + 1]) for at in range(length)]) for output in outputs}


def p_value(counts, probabilities):
    """Outputs too rare for the test are pooled."""
    assert counts.keys() <= probabilities.keys()
    samples = counts.total()
    rare = [output for output, p in probabilities.items() if p * samples < 5]
    cells = [[output] for output in probabilities if output not in rare] + [rare] * bool(rare)
    assert len(cells) > 4
    observed = [sum(counts[output] for output in cell) for cell in cells]
    return chisquare(observed, [samples * sum(probabilities[output] for output in cell) for cell in cells]).pvalue

"""Structured output: a grammar becomes, at each step, the set of tokens that may come next.

A grammar is a graph of `parts`. llguidance and xgrammar follow its schemas, regexes and EBNF, which `compiler` gives
them in a form that they cannot misread and can finish. `distinct` keeps repeats out of sets, which no grammar can.
`hosting` runs it all in processes of their own, and is what a worker calls.
"""

"""Structured output: a grammar becomes, at each step, the set of tokens that may come next.

llguidance and xgrammar do the work. `compiler` gives them each grammar in a form that they cannot misread and can
finish. `hosting` runs it all in processes of their own, and is what a worker calls.
"""

"""What is built on the queries: checks, comparisons, likelihoods and the design of experiments."""

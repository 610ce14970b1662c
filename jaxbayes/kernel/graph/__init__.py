"""Array expressions as a graph: built from a jaxpr, simplified, inspected and run in NumPy."""

from jaxbayes.kernel.graph import identities as identities  # registers the rules of build.make

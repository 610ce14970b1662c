"""Evaluate a function at many points: graph, row algebra, compiler, tiles. Knows no statistics."""

from jaxbayes.kernel import identities as identities  # registers the rules of build.make

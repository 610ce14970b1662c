"""Evaluate a function at many points: graph, row algebra, compiler, tiles. Knows no statistics."""

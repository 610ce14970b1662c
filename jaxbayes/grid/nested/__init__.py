"""The rule for awkward posteriors of a few parameters: lines within lines, cut into panels."""

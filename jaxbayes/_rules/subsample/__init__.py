"""Means over small calibrated samples of another rule's nodes, for tables of three digits."""

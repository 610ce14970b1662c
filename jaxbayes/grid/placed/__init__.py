"""The self-placed grid of a few parameters, and the answers that it gives."""

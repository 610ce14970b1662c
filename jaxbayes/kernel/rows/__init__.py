"""The row algebra, which leaves as little as possible to do for each row of data."""

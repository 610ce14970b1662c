"""The data that several examples share."""

import numpy as np

# Launch temperature in °F, and how many of 6 O-rings failed, on the 23 shuttle flights before
# Challenger's last. Dalal, Fowlkes and Hoadley (1989), JASA 84, 945-957.
FLIGHTS = {
    "temperature": [
        66, 70, 69, 68, 67, 72, 73, 70, 57, 63, 70, 78, 67, 53, 67, 75, 70, 81, 76, 79, 75, 76,
        58,
    ],
    "failures": [0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 2, 0, 0, 0, 0, 0, 0, 2, 0, 1],
}  # fmt: skip

# Fifty independent values from a normal distribution.
VALUES = np.array([
    6.04, 7.46, 5.99, 1.09, 7.72, 6.34, 3.39, 6.74, 6.09, 5.88, 5.09, 6.64, 2.79, 4.51, 3.55,
    6.80, 5.12, 4.12, 2.65, 4.23, 5.02, 4.17, 8.88, 8.02, -3.13, -0.67, 4.48, 3.73, 5.64, 5.65,
    11.35, 1.66, 3.87, 11.13, 6.94, 6.99, 3.46, 0.06, 5.50, 5.33, 1.32, 2.95, 4.78, 2.17, 4.71,
    5.29, 5.11, 3.48, 6.78, 7.67,
])  # fmt: skip

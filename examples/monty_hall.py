"""Monty Hall: you pick door A, and the host opens B to show a goat. Should you switch to C?"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import report, save

import jaxbayes as jb

DOORS = "ABC"
# The chance that the host opens each door (column), given where the car is (row).
HOST = np.array([[0, 0.5, 0.5], [0, 0, 1], [0, 1, 0]])


def game(opened=None):
    car = numpyro.sample("car", dist.Categorical(jnp.ones(3) / 3))
    numpyro.sample("opened", dist.Categorical(jnp.asarray(HOST)[car]), obs=opened)


data = {"opened": DOORS.index("B")}
post = jb.fit(game, data)
likelihood = jb.likelihood.profile(game, data, "car")

answers = {"monty.log_evidence": post.log_evidence}
for car, door in enumerate(DOORS):
    answers[f"monty.{door}.likelihood"] = np.exp(likelihood.log_maximum + likelihood.log_ratio(car))
    answers[f"monty.{door}.posterior"] = post["car"].pmf(car)
report(answers)
print(f"Switching multiplies your chance by {post['car'].pmf(2) / post['car'].pmf(0):.3g}.")

ax = jb.plot.updating(post, "car")
ax.set_xticks(range(3), list(DOORS))
save(ax, "monty-hall")

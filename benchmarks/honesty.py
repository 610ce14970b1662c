"""Fit generated models with known posteriors, and see whether post.error tells the truth.

right          within the default aim
coarse         misses the aim, and is within three times post.error
overconfident  misses the aim, and is further off than that
wrong          over 1e-2 off
refused        a jaxbayes error, although the answer exists
"""

import math
import time
from collections import Counter
from typing import Any

import jaxbayes as jb
from benchmarks.closed_forms import FAMILIES, family, generate
from benchmarks.exact import errors
from benchmarks.harness import Report, options

AIM = 1e-6
WORST_USABLE = 1e-2
HONEST_FACTOR = 3
VERDICTS = ("right", "coarse", "overconfident", "wrong", "refused")


def verdict(error: float, claimed: float) -> str:
    if error <= AIM:
        return "right"
    if error > WORST_USABLE:
        return "wrong"
    return "coarse" if error <= HONEST_FACTOR * claimed else "overconfident"


def judge(seed: int) -> dict[str, Any]:
    """Fit one generated problem at default settings, and compare it with its truth."""
    problem = generate(seed)
    row: dict[str, Any] = {"seed": seed, "family": family(seed).__name__}
    start = time.perf_counter()
    try:
        post = jb.fit(problem.model, problem.data)
        error, where = max(errors(post, problem.log_evidence, problem.truth))
        row |= {"verdict": verdict(error, post.error), "error": error, "claimed": post.error}
    except jb.JaxBayesError as refusal:
        row["verdict"], where = "refused", f"{type(refusal).__name__}: {refusal}"[:80]
    return row | {"seconds": time.perf_counter() - start, "where": where}


def _tally(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    counts = Counter(row["verdict"] for row in rows)
    return {
        "family": name,
        **{key: counts[key] for key in VERDICTS},
        "worst error": max((row["error"] for row in rows if "error" in row), default=math.nan),
        "slowest s": max(row["seconds"] for row in rows),
        "total s": sum(row["seconds"] for row in rows),
    }


def main() -> None:
    parser = options(__doc__, only=[make.__name__ for make in FAMILIES])
    parser.add_argument("--models", type=int, default=1000, help="how many seeds to go through")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    report = Report("honesty")
    seeds = range(args.first_seed, args.first_seed + (24 if args.quick else args.models))
    rows = [judge(seed) for seed in seeds if family(seed).__name__ in args.only]

    if misses := [row for row in rows if row["verdict"] != "right"]:
        report.table("Models that were not right", misses)
    names = dict.fromkeys(row["family"] for row in rows)
    tallies = [_tally(name, [row for row in rows if row["family"] == name]) for name in names]
    total = _tally("all", rows)
    report.table("Verdicts on the evidence, means, sds and quantiles", [*tallies, total])
    report.at_most("wrong answers", total["wrong"], 0)
    honest = 100 * (total["right"] + total["coarse"]) / len(rows)
    report.at_least("per cent within the aim or 3x of post.error", honest, 99)


if __name__ == "__main__":
    main()

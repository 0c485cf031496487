"""PYTHONPATH=tests .cache/venv/bin/python -m soak [--leases N] [--seconds S]"""

import argparse

from soak.run import soak

parser = argparse.ArgumentParser(prog="soak", description=__doc__)
parser.add_argument("--leases", type=int, default=6000)
parser.add_argument("--seconds", type=float, default=1800)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
report = soak(args.leases, args.seconds, args.seed)
print(report)
raise SystemExit(bool(report.problems))

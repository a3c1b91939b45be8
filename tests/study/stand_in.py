"""Takes the place of `python -m dfq_mm nnunet run`: it counts to four and invents scores.

Files named after a run in $STAND_IN_ORDERS make it fail, or pause halfway.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for option in ("--method", "--target-site", "--seed", "--work-dir"):
    parser.add_argument(option)
args, _ = parser.parse_known_args()
folder, orders = Path(args.work_dir), Path(os.environ["STAND_IN_ORDERS"])
name = f"{args.method}-{folder.parent.name}-{args.seed}"
progress = folder / "progress.json"
start = json.loads(progress.read_text())["iteration"] if progress.exists() else 0
with (orders / "started.jsonl").open("a") as log:
    entry = dict(name=name, start=start, pid=os.getpid(), argv=sys.argv[1:])
    print(json.dumps(entry | {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES")}), file=log)

if (orders / f"fail-{name}").exists():
    sys.exit("RuntimeError: told to fail")
progress.write_text(json.dumps({"iteration": 2, "max_iters": 4, "eta_seconds": 4000}))
for _ in range(3000):
    if not (orders / f"pause-{name}").exists():
        break
    time.sleep(0.05)

# Written by hand, since importing dfq_mm.metrics would triple the time of every job.
dice = 0.5 + len(name) / 100
scores = dict(dice=dice, asd=1, assd=1, hd95=1)
site = dict(cases=1, mean=scores, structures={"disc": dict(scores, cases=1, distances_left_out=0)})
(folder / "cases.csv").write_text(
    f"site,case,structure,dice,asd,assd,hd95\n{args.target_site},a,disc,{dice},1,1,1\n"
)
summary = dict(format_version=1, task="segmentation", protocol="strict", patients={}, mean=scores)
summary |= dict(sites={args.target_site: site}, source=dict(sites={}, mean=dict.fromkeys(scores)))
(folder / "summary.tmp").write_text(json.dumps(summary))
(folder / "summary.tmp").rename(folder / "summary.json")

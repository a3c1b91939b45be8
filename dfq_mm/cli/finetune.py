"""``dfq-mm finetune``: a few labelled cases of a new site."""

import argparse
from pathlib import Path

from dfq_mm.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add(
        "--data-root",
        type=Path,
        required=True,
        metavar="DIR",
        help="the labelled cases, or a folder of predictions in which some have been corrected",
    )
    add("--work-dir", type=Path, required=True, metavar="DIR", help="where the results go")
    add(
        "--sources",
        metavar="DIR|none",
        help="the data that the model was trained on (default: where it was then, if still there)",
    )
    add("--max-iters", type=int, metavar="N", help="the steps of each training (default: 150)")
    add("--folds", type=int, default=3, metavar="N", help="for the score after; 0 skips it")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> int:
    from dfq_mm.inference.tuning.finetune import finetune

    options = dict(sources=args.sources, steps=args.max_iters, folds=args.folds, device=args.device)
    tuned = finetune(args.checkpoint, args.data_root, args.work_dir, log=say, **options)
    summary = tuned.summary
    score = "dice" if "dice" in summary["before"] else "accuracy"
    name = {"dice": "Dice"}.get(score, score.capitalize())
    after = f"{100 * summary['after'][score]:.1f}" if summary["after"] else "not measured"
    say(f"{name} before: {100 * summary['before'][score]:.1f}. After: {after}.")
    if summary["after"] and summary["after"][score] < summary["before"][score]:
        say("Fine-tuning did not help on these cases. Keep the first model, or label more.")
    say(f"Checkpoint: {tuned.checkpoint}\nScores: {args.work_dir / 'summary.json'}")
    return 0

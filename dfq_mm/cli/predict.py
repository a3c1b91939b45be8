"""``dfq-mm predict``: masks or classes for new scans."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from dfq_mm.data.names import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        type=Path,
        metavar="CHECKPOINT",
        help="a .pth file that training wrote, or a folder that nnU-Net trained",
    )
    add(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="pictures, volumes, DICOM folders, or folders to search for them",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    add(
        "--with",
        dest="others",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="CHECKPOINT",
        help="further models to average with",
    )
    add("--adapt", action="store_true", help="first adapt to these scans, without labels")
    add(
        "--adapt-by",
        choices=["consistency", "statistics"],
        help="consistency between views (default), or the scans' own BatchNorm statistics",
    )
    add("--dicom-seg", action="store_true", help="also write a DICOM SEG for each DICOM series")
    add("--no-review", action="store_true", help="leave out confidence, flags and the review page")
    add("--probabilities", action="store_true", help="also write probability maps")
    add("--overlays", action="store_true", help="also draw the contours on each scan")
    add(
        "--flips",
        action=argparse.BooleanOptionalAction,
        help="average over each input's mirror images (default: as the model was scored)",
    )
    add(
        "--largest-component",
        action=argparse.BooleanOptionalAction,
        help="keep only each structure's largest part, or all parts (default: as the model was "
        "scored)",
    )
    add(
        "--fill-holes",
        action=argparse.BooleanOptionalAction,
        help="fill each structure's holes (default: as the model was scored)",
    )
    add("--batch-size", type=int, default=16, metavar="N", help="pictures or slices a pass (16)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from dfq_mm.inference.predict import predict

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console)
    task = bar.add_task("Predicting", total=None)
    with ExitStack() as stack:

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            # Started late, so that a refused checkpoint leaves no empty bar behind.
            if not bar.live.is_started:
                stack.enter_context(bar)

        result = predict(
            args.checkpoint,
            args.inputs,
            args.out,
            probabilities=args.probabilities,
            overlays=args.overlays,
            flips=args.flips,
            largest_component=args.largest_component,
            fill_holes=args.fill_holes,
            batch_size=args.batch_size,
            device=args.device,
            progress=show,
            others=args.others,
            adapt=args.adapt_by or ("consistency" if args.adapt else None),
            dicom_seg=args.dicom_seg,
            review=not args.no_review,
        )

    for message in result.failed.values():
        console.out(f"error: {printable(message)}", highlight=False)
    if result.skipped:
        first, more = printable(result.skipped[0]), len(result.skipped) - 1
        print(f"Passed over as masks: {first}" + (f" and {more} more." if more else "."))
    for note in result.notes:
        print(f"warning: {printable(note)}")
    done, total = len(result.done), len(result.done) + len(result.failed)
    print(f"Predicted {done} of {total} inputs: {printable(result.table or args.out)}")
    if result.shelf:
        print(f"Earlier files that would have been mixed in or lost: {printable(result.shelf)}")
    if result.unchecked:
        print(f"This model does not record enough to check {', '.join(result.unchecked)}.")
    if result.review:
        flagged = sum(bool(row.flags) for row in result.done)
        print(
            f"Flagged {flagged} of {done} as unlike the training data: {printable(result.review)}"
        )
    return 2 if result.failed else 0

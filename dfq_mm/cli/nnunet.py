"""``dfq-mm nnunet``: install the trainers, prepare data for them, run them, export a model."""

import argparse
from collections import Counter
from pathlib import Path

from rich.table import Table

from dfq_mm.api.labels import read_labels
from dfq_mm.api.scoring import score
from dfq_mm.cli.common import SETTINGS, add_options, call
from dfq_mm.display import console
from nnunet_plugin import STOCK_TRAINER, TRAINERS
from nnunet_plugin.folders import Folders
from nnunet_plugin.install import DISCOVERY_FOLDER, install, uninstall


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, summary, declare, action in (
        ("install", "make the trainers visible to nnU-Net", _install_arguments, _install),
        ("uninstall", "undo install", None, _uninstall),
        ("prepare", "write a raw data set, or add sites to one", _prepare_arguments, _prepare),
        ("run", "prepare, plan, train, predict and score in one folder", _run_arguments, _run),
        ("record", "measure a model's training data, for its flags", _record_arguments, _record),
        ("export", "copy a model for stock nnU-Net to predict with", _export_arguments, _export),
        ("benchmark", "compare step time and memory with stock", _benchmark_arguments, _benchmark),
    ):
        command = actions.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        if declare:
            declare(command)


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _install_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--print-path",
        action="store_true",
        help="change nothing, and print the folder to set nnUNet_extTrainer to",
    )


def _install(args: argparse.Namespace) -> None:
    if args.print_path:
        print(DISCOVERY_FOLDER)
    else:
        print(f"nnU-Net finds {', '.join(TRAINERS)} through {install()}")


def _uninstall(_args: argparse.Namespace) -> None:
    path = uninstall()
    print(f"Removed {path}" if path else "The trainers were not installed.")


def _set_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="settings",
        **SETTINGS,
        help="a key of the dfq_mm block, such as num_epochs=100 or RDWT.weight=1e-5",
    )


def _label_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, score, "labels")
    parser.add_argument(
        "--regions", action="store_true", help="train on nested structures as sigmoid regions"
    )
    parser.add_argument(
        "--modality",
        help="the channel name, by which nnU-Net normalises (default: CT for Hounsfield units)",
    )


def _device_argument(parser: argparse.ArgumentParser, *devices: str) -> None:
    parser.add_argument("--device", choices=devices, help="default: cuda if there is one, else cpu")


def folds(text: str) -> int | str:
    """argparse names this function when it refuses a value."""
    return text if text == "sites" else int(text)


def _prepare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        help="a data set's folder or cases.csv, or a raw nnU-Net data set to copy; "
        "leave it out to change the one that has this --dataset-id",
    )
    add = parser.add_argument
    add("--dataset-id", type=int, required=True, metavar="N")
    add("--target-site", help="the unseen site; it goes to imagesTs and labelsTs")
    _set_argument(parser)
    add("--name", help="the name after DatasetN_ (default: that of DATA)")
    add(
        "--folds",
        type=folds,
        help="a number (default: 5, or 1 if rows are marked val), or 'sites' to leave out one "
        "source site in each",
    )
    add("--split-seed", type=int, default=0, help="of the division into folds")
    _label_arguments(parser)
    add = parser.add_argument_group("for a data set already in nnU-Net's format").add_argument
    add("--sites", type=Path, metavar="CSV", help="a table with the columns case, site[, patient]")
    add("--site-pattern", metavar="REGEX", help="finds the site in a case's name, as ^([^_]+)_")
    add("--add", action="store_true", help="add DATA's cases as source sites")
    add("--overwrite-splits", action="store_true", help="replace splits_final.json; keeps a copy")


def _prepare(args: argparse.Namespace) -> None:
    from nnunet_plugin.datasets.prepare import PrepareOptions, prepare

    folders = Folders.from_environment()
    options = call(PrepareOptions, args, labels=read_labels(args.labels))
    prepared = prepare(args.data, options, folders)
    print(prepared.folder)
    table = Table("Site", "Training cases", "Unseen cases")
    counts = {part: Counter(sites) for part, sites in prepared.sites().items()}
    for site in sorted({*counts["Tr"], *counts["Ts"]}):
        table.add_row(site, *(str(counts[part][site] or "") for part in ("Tr", "Ts")))
    if table.row_count:
        console().print(table)
    print(f"Channels: {', '.join(prepared.description['channel_names'].values())}")
    print(f"Labels: {prepared.description['labels']}")
    for note in prepared.notes:
        print(f"note: {note}")
    if args.folds == "sites":
        numbers = " ".join(map(str, range(len(counts["Tr"]))))
        print(f"Train the folds {numbers}, and give nnUNetv2_find_best_configuration -f {numbers}")
    if len(folders.copies(prepared.folder, "dataset.json")) == 1:
        print(f"Next: nnUNetv2_plan_and_preprocess -d {args.dataset_id}")


def _run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the data set's folder, or its cases.csv")
    parser.add_argument("--trainer", required=True, choices=(*TRAINERS, STOCK_TRAINER))
    parser.add_argument("--configuration", required=True, help="2d, 3d_fullres or 3d_lowres")
    parser.add_argument("--target-site", required=True, help="the unseen site")
    parser.add_argument("--work-dir", type=Path, required=True, help="a stopped run continues")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--split-version", type=int, metavar="N", help="1 splits a new run as earlier versions did"
    )
    parser.add_argument("--max-iters", type=int, help="steps in all (default: nnU-Net's 250,000)")
    _set_argument(parser)
    parser.add_argument(
        "--planner", default="ExperimentPlanner", help="such as nnUNetPlannerResEncM"
    )
    _label_arguments(parser)
    add_options(parser, score, "protocol", "absent")
    parser.add_argument("--method", help="a name for this run's method in reports")
    _device_argument(parser, "cuda", "cpu", "mps")


def _run(args: argparse.Namespace) -> None:
    from dfq_mm.metrics.result_display import ResultDisplay
    from dfq_mm.metrics.results import CASES
    from nnunet_plugin.runs.run import NnUNetRunOptions, run

    options = call(NnUNetRunOptions, args, labels=read_labels(args.labels))
    summary = run(args.data, options, lambda line: print(line, flush=True))
    ResultDisplay(summary).show()
    print(f"Scores by case: {args.work_dir / CASES}")


def _record_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_DIR", help="the folder above fold_N, or one fold")
    add("--data-root", type=Path, metavar="DIR", help="its raw data set (default: in nnUNet_raw)")
    _device_argument(parser, "cuda", "cpu")


def _record(args: argparse.Namespace) -> None:
    from nnunet_plugin.models.loading import load_folder

    print(load_folder(args.model, args.device).record_training_data(args.data_root))


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="the folder above fold_N")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")


def _export(args: argparse.Namespace) -> None:
    from nnunet_plugin.models.export import export_model, lay_out_for_slicer

    for path in export_model(args.model, args.out):
        print(path)
    print("Predict with nnUNetv2_predict_from_modelfolder, giving that folder as -m.")
    print(f"In 3D Slicer's nnUNet module, the model path is {lay_out_for_slicer(args.out)}")


def _benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset-id", type=int, required=True, metavar="N", help="once planned")
    parser.add_argument("--configuration", required=True, help="2d, 3d_fullres or 3d_lowres")
    parser.add_argument("--plans", default="nnUNetPlans")
    parser.add_argument("--steps", type=int, default=5, help="timed, after one to warm up")
    _set_argument(parser)
    _device_argument(parser, "cuda", "cpu")


def _benchmark(args: argparse.Namespace) -> None:
    from nnunet_plugin.benchmark import step_costs

    costs = step_costs(
        args.dataset_id, args.configuration, args.plans, args.settings, args.steps, args.device
    )
    table = Table("Trainer", "Step (ms)", "× stock", "Peak (MiB)", "× stock")
    for cost in costs:
        table.add_row(
            cost.trainer,
            f"{cost.milliseconds:,.0f}",
            f"{cost.milliseconds / costs[0].milliseconds:.2f}",
            f"{cost.peak_bytes / 2**20:,.0f}",
            f"{cost.peak_bytes / costs[0].peak_bytes:.2f}",
        )
    console().print(table)

"""``dfq-mm doctor``: describe and test this installation, as plain text for a bug report."""

import argparse

from dfq_mm.doctor.examination import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with status 1 if anything failed. A missing host is no failure."


def run(args: argparse.Namespace) -> int:
    failed = []
    for finding in examine():
        mark = "FAILED: " if finding.failed else ""
        text = finding.text.replace("\n", "\n" + " " * 16)
        # At once, so that a crash in the driver shows how far it got.
        print(f"{finding.subject:<16}{mark}{text}", flush=True)
        failed += [finding.subject] if finding.failed else []
    print(f"\nFailed: {', '.join(dict.fromkeys(failed))}." if failed else "\nNo fault found.")
    return 1 if failed else 0

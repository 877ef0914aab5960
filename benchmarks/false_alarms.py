"""Builds each model type with the rewriter's own builder, and has the checker compare it with a copy of itself."""

from __future__ import annotations

import os
import sys
import tempfile

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # The models have random weights.

import transformers
from harness import command, processes
from harness.rows import Row

import rewriter
from rewriter.models import catalog, tiny
from rewriter.models.cloning import clone
from rewriter.models.failures import MissingPackageError
from rewriter.models.inputs import infer_inputs


def main() -> int:
    parser = command.parser_for(__doc__, "model types (default: all)")
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in catalog.model_types()]:
        parser.error(f"unknown model type {unknown[0]!r}")
    columns = ["built"] if args.build_only else ["built", "equal"]

    def measure(name: str) -> Row:
        try:
            model = tiny.build_model_type(name)
        except MissingPackageError as error:
            return dict.fromkeys(columns, f"n/a {error}")
        row = {"built": "ok with text alone" if infer_inputs(model).left_out else "ok"}
        if args.build_only:
            return row
        with tempfile.TemporaryDirectory() as scratch:
            report = rewriter.check(model, clone(model), targets=[], save_to=scratch)
        return row | {"equal": f"WRONG {report.mismatches[0].message}" if report.mismatches else "ok"}

    processes.warm_up()
    table = f"false-alarms-{transformers.__version__}"
    return command.run(table, args.names or list(catalog.model_types()), measure, columns, args)


if __name__ == "__main__":
    sys.exit(main())

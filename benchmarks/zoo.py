"""Traces a tiny model of each architecture of the installed transformers, and compares with the pinned rows."""

from __future__ import annotations

import sys

from harness import command, processes, rows, tiny
from harness.judge import Judge, rewritten, tracer_names


def main() -> int:
    parser = command.parser_for(__doc__, "model types, or TYPE+VARIANT (default: all that are pinned)")
    parser.add_argument("--tracers", type=tracer_names, default="eager,compile,onegraph,export,jax")
    parser.add_argument("--stock", action="store_true", help="trace the models as they are")
    parser.add_argument("--resize", action="store_true", help="add a call of another batch size and length")
    parser.add_argument("--logits", action="store_true", help="return only the logits")
    parser.add_argument("--stock-fails", metavar="TRACER", help="take the models that fail it as they are")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name.partition("+")[0] not in tiny.model_classes()]:
        parser.error(f"unknown model type {unknown[0]!r}")

    def measure(name: str) -> rows.Row:
        model, calls = tiny.build(name, args.resize)
        if args.logits:
            model.register_forward_hook(lambda module, inputs, outputs: outputs.logits)
        changed = None if args.stock else rewritten(model, calls[0])
        return Judge(model, calls, changed, dynamic=args.resize).verdicts(args.tracers)

    parts = {"stock": args.stock, "zoo": not args.stock, "resized": args.resize, "logits": args.logits}
    table = "-".join([*(part for part, is_chosen in parts.items() if is_chosen), tiny.transformers.__version__])
    names = args.names or list(rows.read(args.pinned / f"{table}.tsv")) or tiny.names()
    if args.stock_fails and not args.names:
        stock = rows.read(rows.PINNED / f"stock-{tiny.transformers.__version__}.tsv")
        names = [name for name, row in stock.items() if row[args.stock_fails] not in ("ok", "n/a")]
    processes.warm_up()
    return command.run(table, names, measure, args.tracers, args)


if __name__ == "__main__":
    sys.exit(main())

"""Traces tiny models of other libraries than transformers, at two sizes, and compares with the pinned rows."""

from __future__ import annotations

import sys

import corpus_models
from harness import command, processes, rows
from harness.judge import Judge, rewritten, tracer_names


def main() -> int:
    parser = command.parser_for(__doc__, "LIBRARY.MODEL, or a whole LIBRARY (default: all)")
    parser.add_argument("--tracers", type=tracer_names, default="eager,compile,export")
    parser.add_argument("--stock", action="store_true", help="trace the models as they are")
    args = parser.parse_intermixed_args()
    known = list(corpus_models.builders())
    if unknown := set(args.names) - {*known, *corpus_models.LIBRARIES}:
        parser.error(f"unknown model {unknown.pop()!r}")

    def measure(name: str) -> rows.Row:
        model, calls = corpus_models.build(name)
        changed = None if args.stock else rewritten(model, calls[0])
        return Judge(model, calls, changed, dynamic=True).verdicts(args.tracers)

    names = [name for name in known if not args.names or {name, name.partition(".")[0]} & set(args.names)]
    processes.warm_up()
    return command.run("corpus-stock" if args.stock else "corpus", names, measure, args.tracers, args)


if __name__ == "__main__":
    sys.exit(main())

"""`rewriter rules [NAME]`."""

from __future__ import annotations

import argparse
import inspect

HELP = "list the rules, or explain one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the rule to explain")
    parser.add_argument("--markdown", action="store_true", help="explain every rule, as one Markdown page")


def run(args: argparse.Namespace) -> int:
    from rewriter.engine.options import Options
    from rewriter.engine.registry import all_rules
    from rewriter.manual import explain, manual

    if args.markdown:
        print(manual(), end="")
    elif args.name is not None:
        for name in Options.checked(only=[args.name]).only or ():
            rule = all_rules()[name]
            print(f"{explain(rule)}\nStage {rule.stage.name}, in {inspect.getfile(rule.run)}")
    else:
        width = max(map(len, all_rules()))
        for name, rule in sorted(all_rules().items()):
            print(f"{name:{width}}  {rule.summary}")
    return 0

"""Analyses the text of a small model, without torch and without rules."""

import ast

from rewriter.analysis.effects import effects_of
from rewriter.analysis.text_resolver import analyse_text
from rewriter.engine.rule import Example
from rewriter.sources.module import SourceModule


class Analysed:
    """The arguments are those of `Example`. The input `x` is declared to be a tensor."""

    def __init__(self, forward, init="", outside=""):
        source = Example(forward, init, outside).source()
        head, _, body = source.rpartition("def forward(self, x):")
        self.program = analyse_text([SourceModule(f"{head}def forward(self, x: torch.Tensor):{body}", "<model>")])
        self.units = {unit.source.qualname: unit for unit, _ in self.program.analysed()}
        self.facts = self.units["Model.forward"].facts

    def node(self, text):
        """Return the last expression or statement of `forward` whose source is `text`."""
        nodes = [node for node in ast.walk(self.facts.function) if ast.unparse(node) == text]
        return max(nodes, key=lambda node: (node.lineno, node.col_offset))

    def value(self, text):
        return self.facts.value(self.node(text))

    def effects(self, text):
        return effects_of(self.program, self.facts, [self.node(text)])

    @property
    def tensor_tests(self):
        """The source of each condition in `forward` that tensor values decide."""
        return {ast.unparse(test) for test in self.facts.tests}

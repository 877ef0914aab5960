"""The text of one carried definition: with its edits, and with each name meaning what it means in the stock module."""

from __future__ import annotations

import ast
import collections
import functools
import sys
import types
from collections.abc import Iterator, Sequence

from rewriter.analysis.introspection import class_reads
from rewriter.analysis.syntax import is_name
from rewriter.delivery.imports import first_line, import_level
from rewriter.delivery.module_text import identifiers_in
from rewriter.delivery.package.contents import Contents, Excerpt, Settings
from rewriter.delivery.package.scopes import global_names
from rewriter.delivery.plans.plan import FunctionPlan
from rewriter.engine.draft import Draft, Splice
from rewriter.engine.formatting import formatted
from rewriter.engine.run import runtime_alias
from rewriter.sources.module import definitions_in, flat_statements

WIDTH = 119
REMOTE = "transformers_modules."
"""The package under which transformers imports the code that comes with a checkpoint."""

# Their decorators only write docstrings, from the path of the file among other things.
_DOCUMENTERS = ("transformers.utils.doc", "transformers.utils.auto_docstring", "transformers.utils.args_doc")


class Copier:
    """Copies definitions out of one module, and notes the names that they need."""

    def __init__(self, excerpt: Excerpt, contents: Contents) -> None:
        self.excerpt, self.contents, self.source = excerpt, contents, excerpt.source
        self.runtime = runtime_alias(excerpt.source)
        self.from_stock: set[str] = set()
        """Global names to import as the stock module has them."""
        self.from_package: dict[str, tuple[Excerpt, str]] = {}
        """Global names that stand for a carried function, with where that is."""
        self.from_support: set[str] = set()
        self.helpers: set[str] = set()
        """The names that are used of the runtime."""

    @functools.cached_property
    def _taken(self) -> set[str]:
        return identifiers_in(self.source) | set(vars(self.excerpt.module))

    def free(self, name: str) -> str:
        """Return `name`, or a variant of it that the stock module does not use."""
        return self.free(f"{name}_") if name in self._taken else name

    def support(self, name: str) -> str:
        self.from_support.add(name)
        return self.free(name)

    def definition(self, node: ast.FunctionDef, owner: ast.ClassDef | None = None) -> list[str]:
        """Return the lines of a function or a method, with its edits, as the package has them."""
        first = self.source.functions[node].first_line
        lines, end = self.source.lines[first - 1 : node.end_lineno], 0
        edited = []
        for source in self.source.functions.values():  # An edited function includes the edits of those inside it.
            if end < source.first_line and source.first_line in self.excerpt.plans:
                if first <= source.first_line <= (node.end_lineno or 0):
                    end = source.node.end_lineno or 0
                    edited.append((source.first_line, end))
        cls = vars(self.excerpt.module).get(owner.name) if owner else None
        settings = self.contents.settings_of(cls) if isinstance(cls, type) else {}
        for start, last in edited[::-1]:
            lines[start - first : last - first + 1] = self._redirected(self.excerpt.plans[start], settings)
        return self.relinked(lines, owner, self.source.lines[first - 1 : node.end_lineno])

    def relinked(self, lines: list[str], owner: ast.ClassDef | None = None, tidy: Sequence[str] = ()) -> list[str]:
        """Make each global name mean what it does in the stock module. Lines in `tidy` are never wrapped again."""
        draft = _parsed(lines)
        draft = draft.spliced(list(self._without_documenters(draft)))
        draft = draft.spliced([*self._names(draft, owner), *self._statements(draft, owner)])
        return formatted(draft, _parsed(list(tidy or lines)), WIDTH).own_lines

    def _redirected(self, plan: FunctionPlan, settings: Settings) -> list[str]:
        draft, splices = _parsed(plan.text.split("\n")[1:-1]), []
        for callee in plan.redirected(draft.node):
            start, end = draft.start_of(callee), draft.end_of(callee)
            splices += [Splice(start, start, f"{self.support('rewritten')}("), Splice(end, end, ")")]
        draft = draft.spliced(splices)
        draft = self._checking(draft, settings) if plan.checks_settings and settings else draft
        reads = [read for read, _ in class_reads(draft.node)] if plan.asks_for_class else []
        opening = [Splice(at, at, f"{self.support('stock_class_of')}(") for at in map(draft.start_of, reads)]
        return draft.spliced([*opening, *(Splice(at, at, ")") for at in map(draft.end_of, reads))]).own_lines

    def _checking(self, draft: Draft, settings: Settings) -> Draft:
        """Begin the method with a check of the settings, for tracers. Eager mode follows a change by itself."""
        node = draft.node
        first = node.body[1 if len(node.body) > 1 and ast.get_docstring(node) is not None else 0]
        if first.lineno == node.lineno:
            return draft
        start = first_line(first)
        indent, receiver = draft.indent_at(start), [*node.args.posonlyargs, *node.args.args][0].arg
        guard = "torch.compiler.is_compiling()" if self.contents.is_torch_only else f"{self.runtime}.is_tracing()"
        check = f"{self.support('check_settings')}({receiver}, {settings!r})".replace("'", '"')
        text = f"{indent}if {guard}:\n{indent}{draft.indent_unit}{check}\n"
        return draft.spliced([Splice((start, 0), (start, 0), text)])

    def _without_documenters(self, draft: Draft) -> Iterator[Splice]:
        for decorator in draft.node.decorator_list:
            if getattr(self.excerpt.value_of(decorator), "__module__", None) in _DOCUMENTERS:
                yield Splice((decorator.lineno, 0), ((decorator.end_lineno or 0) + 1, 0), "")

    def _names(self, draft: Draft, owner: ast.ClassDef | None) -> Iterator[Splice]:
        stock = self.free("stock")
        members = set(definitions_in(owner.body if owner else [])) - {draft.node.name}
        for name in global_names(draft.node):
            parent, start = draft.parents[name], draft.start_of(name)
            if owner is not None and name.id in members and start < draft.start_of(draft.node.body[0]):
                yield Splice(start, start, f"{stock}.{owner.name}.")
            elif name.id == self.runtime and isinstance(parent, ast.Attribute):
                self.helpers.add(parent.attr)
            elif (callee := self._carried_callee(draft, name)) is not None:
                home = self.contents.homes[self.excerpt.value_of(callee)]
                alias = name.id if callee is name else self.free(home[1])
                self.from_package[alias] = home
                yield Splice(start, draft.end_of(callee), alias)
            # An edit or a `finish_init` may use torch where the module does not, or imports it only for type checks.
            elif self._is_fixed(name.id) or (name.id == "torch" and "torch" not in vars(self.excerpt.module)):
                self.from_stock.add(name.id)
            elif name.id in self._bindings or (name.id in vars(self.excerpt.module) and not name.id.startswith("__")):
                yield Splice(start, start, f"{stock}.")

    def _carried_callee(self, draft: Draft, node: ast.expr) -> ast.expr | None:
        """Return the dotted name that starts with `node`, if it is a carried function that is called or decorates.

        As a mere value a function stays the stock one, because other code compares such values.
        """
        parent = draft.parents[node]
        value = self.excerpt.value_of(node)
        if isinstance(parent, ast.Attribute) and isinstance(value, types.ModuleType):
            return self._carried_callee(draft, parent)
        if isinstance(parent, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            is_called = node in parent.decorator_list
        else:
            is_called = isinstance(parent, ast.Call) and parent.func is node
        return node if is_called and self._is_carried(value) else None

    def _is_carried(self, value: object) -> bool:
        return callable(value) and any(value is function for function in self.contents.homes)

    def _is_fixed(self, name: str) -> bool:
        """Return whether an import gives what the stock function would find, on any machine and at any time."""
        value = vars(self.excerpt.module).get(name)
        is_overridden = self._is_carried(value) or any(value is cls for cls in self.excerpt.classes)
        # A library that may run without torch imports it under a condition, which holds wherever a model runs.
        is_torch = isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "torch"
        is_bound_once = self._bindings.get(name) == {"always"} and name in vars(self.excerpt.module)
        return is_torch or (is_bound_once and not is_overridden)

    @functools.cached_property
    def _bindings(self) -> dict[str, set[str]]:
        """Return the ways in which the module binds each of its names."""
        found = collections.defaultdict(set)
        for outer in self.source.tree.body:
            for statement in flat_statements([outer]):
                is_import = isinstance(statement, (ast.Import, ast.ImportFrom))
                for name in self.source.imported_by(statement) if is_import else definitions_in([statement]):  # type: ignore[arg-type]
                    found[name].add("always" if statement is outer else "under a condition")
        for node in ast.walk(self.source.tree):
            if isinstance(node, ast.Global):
                for name in node.names:
                    found[name].add("by a function")
        return dict(found)

    def _statements(self, draft: Draft, owner: ast.ClassDef | None) -> Iterator[Splice]:
        for node in ast.walk(draft.node):
            if isinstance(node, ast.Global):
                yield Splice(draft.start_of(node), draft.end_of(node), "pass")
            elif isinstance(node, ast.ImportFrom) and node.level and not self.source.name.startswith(REMOTE):
                absolute = ast.ImportFrom(self.origin_of(node), node.names, 0)
                yield Splice(draft.start_of(node), draft.end_of(node), ast.unparse(absolute))
            elif isinstance(node, (ast.Import, ast.ImportFrom)) and _is_optional(node):
                yield from _guarded(draft, node)
            elif owner is not None and isinstance(node, ast.Call) and ast.unparse(node) == "super()":
                # The override stands for the stock method, so the next one is that of the stock class's base.
                receiver = [*draft.node.args.posonlyargs, *draft.node.args.args][0].arg
                home, method = f"{self.free('stock')}.{owner.name}, {receiver}", draft.parents[node]
                outer, text = draft.parents[method], f"super({home})"
                if isinstance(method, ast.Attribute) and isinstance(outer, ast.Call) and method in outer.args:
                    if is_name(outer.func, self.free("rewritten")):
                        node, text = outer, f'{self.support("inherited")}({home}, "{method.attr}")'
                yield Splice(draft.start_of(node), draft.end_of(node), text)

    def origin_of(self, node: ast.ImportFrom) -> str:
        """Return the module after `from`, as a file of the package has to write it."""
        if self.source.name.startswith(REMOTE):
            return "." * node.level + (node.module or "")
        alias = node.names[0]
        return self.source.imported_by(node)[alias.asname or alias.name].rpartition(".")[0]


def _is_optional(node: ast.Import | ast.ImportFrom) -> bool:
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    packages = {name.partition(".")[0] for name in names} - {"torch", "transformers", *sys.stdlib_module_names}
    return bool(packages) and not import_level(node)


def _guarded(draft: Draft, node: ast.stmt) -> Iterator[Splice]:
    """Put an import under `try`. transformers refuses a file from the Hub that names a missing package elsewhere."""
    indent, inner = draft.indent_at(node.lineno), draft.indent_at(node.lineno) + draft.indent_unit
    rest = draft.lines[(node.end_lineno or 0) - 1][draft.end_of(node)[1] :].lstrip()
    if node.col_offset == len(indent) and not rest.startswith(";") and not isinstance(draft.parents[node], ast.Try):
        text = f"try:\n{inner}{ast.unparse(node)}\n{indent}except ImportError:\n{inner}raise"
        yield Splice(draft.start_of(node), draft.end_of(node), text)


def _parsed(lines: list[str]) -> Draft:
    return Draft.parse(lines, [0] * len(lines))

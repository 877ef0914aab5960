"""Converts the body of a loop over experts, which handles one expert's rows, into code for the rows of all experts."""

from __future__ import annotations

import ast
import enum
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.data_dependence import torch_layers
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.liveness import assigned_names, read_names
from rewriter.analysis.syntax import is_constant
from rewriter.engine.code import Moved, call, expression, statements
from rewriter.engine.subject import Subject
from rewriter.transforms.sizes.origins import integer, is_only_joined, is_pure, operation_of, origin


class NotRowWise(Exception):
    """The body does more than send rows through their expert, and store the results."""


class Role(enum.Enum):
    FIXED = "the same in every iteration"
    ID = "the expert's number"
    COLUMN = "that number in a tensor of shape (1,)"
    EXPERT = "the expert"
    MASK = "true where the expert was chosen"
    BATCHED_MASK = "that mask with a first dimension of size 1"
    INDICES = "the tuple of indices where the mask is true"
    ROWS = "a tensor with one row for each of those places"
    BATCHED_ROWS = "those rows with a first dimension of size 1"
    COUNT = "the number of rows"
    START = "where the expert's run begins, in rows that are sorted by expert"
    END = "where that run ends"


_DROPPED = (Role.ID, Role.COLUMN, Role.MASK, Role.BATCHED_MASK, Role.COUNT, Role.START, Role.END)
_WHOLE = (":", "...", "None")


class AllRows:
    """Gives each value of the body a `Role`. `ids` is the variable that holds, in the new code, each row's expert."""

    def __init__(self, subject: Subject, loop: ast.For, roles: dict[str, Role], experts: ast.expr | None) -> None:
        self.subject, self.loop, self.roles, self.experts = subject, loop, dict(roles), experts
        self.ids = subject.fresh("expert_ids")
        self.varying = set(assigned_names([loop])) - roles.keys()
        self.one_hot: tuple[ast.expr, int] | None = None
        """The mask with a slice for each expert, and that dimension."""
        self.compared: ast.expr | None = None
        """The ids that are compared with the expert's number."""
        self.sorted_rows: ast.expr | None = None
        """The rows, sorted by expert, of which each iteration takes a slice."""
        self.offset: ast.expr | None = None
        """What is added to the expert's number, to index the list."""
        self.targets: list[ast.expr] = []
        """The tensors and lists that take the results."""
        self.fixed: list[ast.expr] = []
        self.replacing: dict[ast.AST, Any] = {}

    def block(self, body: list[ast.stmt]) -> list[Any]:
        return [code for statement in body for code in self._statement(statement)]

    def _moved(self, node: Any) -> Moved:
        inside = set(ast.walk(node))
        changes = {part: code for part, code in self.replacing.items() if part in inside}
        return Moved([node] if isinstance(node, ast.stmt) else node, changes, with_comments=False)

    def _statement(self, node: ast.stmt) -> list[Any]:
        """Return the code that does for all rows what `node` does for those of one expert."""
        match node:
            case ast.If(test, [ast.Continue()], []) if self._is_empty(test) is True and node in self.loop.body:
                return []
            case ast.If(test, body, []) if self._is_empty(test) is False and not self._is_read_later(node):
                return self.block(body)
            case ast.Assign([ast.Name(name)], value):
                self.roles[name] = role = self.role(value)
                if role is Role.FIXED and name in read_names([value]):
                    raise NotRowWise
                return [] if role in _DROPPED else [self._moved(node)]
            case ast.AugAssign(ast.Name(name), ast.Add(), value) if self.roles.get(name) is Role.START:
                self._expect(value, Role.COUNT)
                self.roles[name] = Role.END
                return []
            case ast.Assign([ast.Tuple(names)], value) if all(isinstance(name, ast.Name) for name in names):
                self._expect(value, Role.INDICES)
                self.roles |= dict.fromkeys(map(ast.unparse, names), Role.ROWS)
                return [self._moved(node)]
            case ast.Assign([ast.Subscript() as target], value) | ast.AugAssign(
                ast.Subscript() as target, ast.Add(), value
            ):
                return [self._store(node, target, value)]
            case ast.AugAssign(ast.Name() as rows, _, value) if self.role(rows) is Role.ROWS:
                self._expect(value, Role.ROWS, Role.FIXED)
                return [self._moved(node)]
            case ast.Expr(ast.Call(ast.Attribute(items, "append"), [value], [])):
                self._expect(value, Role.ROWS)
                if self.sorted_rows and is_only_joined(self.subject, items):
                    self.targets.append(items)
                    return [self._moved(node)]
            case ast.Expr(ast.Call(ast.Attribute(target, "index_add_"), [ast.Constant(0), index, value], [])):
                self._expect(index, Role.ROWS)
                self._note_write(target, value, "0")
                return [self._moved(node)]
        raise NotRowWise

    def _is_read_later(self, branch: ast.If) -> bool:
        """Return whether a variable that only an expert with rows sets could keep the value of an earlier one."""
        read_later = self.subject.live_after(branch).intersection(assigned_names([branch]))
        return any(self.roles.get(name) not in (Role.START, Role.END) for name in read_later)

    def _store(self, node: ast.stmt, target: ast.Subscript, value: ast.expr) -> Any:
        """Return the code for a write to `target`.

        A mask names each place once. An index of tokens names it once for each of the token's experts, so it must add.
        """
        first = index_parts(target)[0]
        if self.role(first) is Role.MASK and self._is_plain_index(target):
            self._selected(target)
            self._note_write(target.value, value, None if isinstance(node, ast.AugAssign) else self._moved(target))
            return self._moved(node)
        is_sum = isinstance(node, ast.AugAssign) and len(index_parts(target)) == 1 and self.role(first) is Role.ROWS
        if not is_sum or not self._are_distinct():
            raise NotRowWise
        self._note_write(target.value, value, "0")
        parts = {"out": target.value, "index": self._moved(first), "value": self._moved(value)}
        return statements("{out}.index_add_(0, {index}, {value}.to({out}.dtype))", **parts)

    def _are_distinct(self) -> bool:
        """Return whether no token has one expert twice, as when `topk` chose them."""
        source = self.compared or (self.one_hot and one_hot_ids(self.subject, self.one_hot[0]))
        if not isinstance(source, ast.Name):
            return False
        chosen = [node for node in self.subject.find(ast.Assign) if source.id in assigned_names([node])]
        return len(chosen) == 1 and operation_of(self.subject, chosen[0].value)[0] == "topk"

    def _note_write(self, target: ast.expr, value: ast.expr, otherwise: Any) -> None:
        """Note that `value` goes into `target`. A compared id may be that of no expert: its row gets `otherwise`."""
        if not isinstance(target, ast.Name) or target.id in self.varying:
            raise NotRowWise
        self._expect(value, Role.ROWS)
        self.targets.append(target)
        if self.compared is not None:
            inside, code = set(ast.walk(value)), self._moved(value)
            self.replacing = {node: new for node, new in self.replacing.items() if node not in inside}
            is_known = expression("{ids}.flatten() == {given}.flatten()", ids=self.ids, given=self.compared)
            self.replacing[value] = call("{rt}.where_rows", is_known, code, otherwise or "0")

    def _is_empty(self, test: ast.expr) -> bool | None:
        """Return the truth of `test` for an expert with no rows, if it asks nothing else."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                answer = self._is_empty(operand)
                return None if answer is None else not answer
            case ast.Compare(count, [ast.Eq() | ast.Gt() | ast.NotEq() as op], [ast.Constant(0)]):
                return isinstance(op, ast.Eq) if self.role(count) is Role.COUNT else None
        operation, arguments = operation_of(self.subject, test)
        if operation == "any" and len(arguments) == 1:
            return False if self.role(arguments[0]) is Role.MASK else None
        return False if self.role(test) is Role.COUNT else None

    def _expect(self, node: ast.expr, *roles: Role) -> Role:
        if (role := self.role(node)) not in roles:
            raise NotRowWise
        return role

    def role(self, node: ast.expr) -> Role:
        """Return the role of an expression, and note in `replacing` how it changes for all rows."""
        fixed = {name for name, role in self.roles.items() if role is Role.FIXED}
        if (self.varying | self.roles.keys()).intersection(read_names([node])) <= fixed:
            if not is_pure(self.subject, [node]):
                raise NotRowWise
            self.fixed.append(node)
            return Role.FIXED
        match node:
            case ast.Name(name) if name in self.roles:
                return self.roles[name]
            case ast.Attribute(owner, "dtype" | "device") if self.role(owner) is Role.ROWS:
                return Role.FIXED
            case ast.Subscript():
                return self._subscript(node)
            case ast.Compare(left, [ast.Eq()], [right]):
                if {self.role(left), self.role(right)} == {Role.FIXED, Role.ID}:
                    return self._from_ids(left if self.role(left) is Role.FIXED else right)
            case ast.BinOp(left, op, right):
                roles = {self.role(left), self.role(right)}
                if roles == {Role.START, Role.COUNT} and isinstance(op, ast.Add):
                    return Role.END
                if roles <= {Role.ROWS, Role.FIXED} and not isinstance(op, ast.MatMult):
                    return Role.ROWS if Role.ROWS in roles else Role.FIXED
            case ast.Call():
                return self._call(node)
        raise NotRowWise

    def _from_ids(self, ids: ast.expr) -> Role:
        if self.one_hot or (self.compared is not None and ast.unparse(self.compared) != ast.unparse(ids)):
            raise NotRowWise
        self.compared = ids
        return Role.MASK

    def _subscript(self, node: ast.Subscript) -> Role:
        if isinstance(node.value, ast.Attribute) and node.value.attr == "shape" and integer(node.slice) == 0:
            self._expect(node.value.value, Role.ROWS)
            return Role.COUNT
        held, parts = self.role(node.value), index_parts(node)
        texts = list(map(ast.unparse, parts))
        if held is Role.COLUMN and texts == ["0"]:
            return Role.ID
        if held is Role.INDICES and integer(node.slice) is not None:
            return Role.ROWS
        if held is Role.ROWS and texts[0] in (":", "...") and set(texts) <= set(_WHOLE):
            return Role.ROWS
        if held is not Role.FIXED:
            raise NotRowWise
        if torch_layers(self.subject.value(node.value)) == {"ModuleList"}:
            return self._expert(node)
        if isinstance(parts[0], ast.Slice) and parts[0].lower and parts[0].upper and not parts[0].step:
            self._expect(parts[0].lower, Role.START)
            self._expect(parts[0].upper, Role.END)
            if not set(texts[1:]) <= {":", "..."}:
                raise NotRowWise
            self.sorted_rows, self.replacing[node] = self.sorted_rows or node.value, node.value
            return Role.ROWS
        given = [index for index, text in enumerate(texts) if text not in _WHOLE]
        roles = [self.role(parts[index]) for index in given]
        if roles in ([Role.ID], [Role.COLUMN]) and "None" not in texts:
            axis = given[0] - len(parts) if "..." in texts[: given[0]] else given[0]
            return self._from_one_hot(node.value, axis, roles[0])
        if roles == [Role.MASK] and self._is_plain_index(node):
            return self._selected(node)
        if set(roles) == {Role.ROWS} and given == list(range(given[0], given[0] + len(given))):
            if texts[: given[0]] in ([], ["None"]):
                return Role.BATCHED_ROWS if given[0] else Role.ROWS
        raise NotRowWise

    def _is_plain_index(self, node: ast.Subscript) -> bool:
        return self.compared is not None and all(ast.unparse(part) in _WHOLE for part in index_parts(node)[1:])

    def _selected(self, node: ast.Subscript) -> Role:
        """Replace the mask in `x[mask]` by the indices of all places."""
        places = call("{rt}.every_index", self.ids)
        if rest := index_parts(node)[1:]:
            places = expression("(*{places}, {rest})", places=places, rest=", ".join(map(ast.unparse, rest)))
        self.replacing[node.slice] = places
        return Role.ROWS

    def _from_one_hot(self, mask: ast.expr, axis: int, index: Role) -> Role:
        """Note that the expert's number picks its slice of `mask`. The whole body must use one mask and one axis."""
        first_mask, first_axis = self.one_hot or (mask, axis)
        if self.compared is not None or ast.unparse(first_mask) != ast.unparse(mask) or first_axis != axis:
            raise NotRowWise
        if axis not in _class_axes(self.subject, mask) or (index is Role.COLUMN and axis != 0):
            raise NotRowWise
        self.one_hot = mask, axis
        return Role.MASK if index is Role.ID else Role.BATCHED_MASK

    def _expert(self, node: ast.Subscript) -> Role:
        index = node.slice
        if isinstance(index, ast.BinOp) and isinstance(index.op, ast.Add) and self.role(index.right) is Role.FIXED:
            self.offset, index = index.right, index.left
        self._expect(index, Role.ID, Role.COLUMN)
        if self.experts is not None and ast.unparse(self.experts) != ast.unparse(node.value):
            raise NotRowWise
        self.experts, self.replacing[node] = node.value, call("{rt}.stacked", node.value, self.ids)
        return Role.EXPERT

    def _call(self, node: ast.Call) -> Role:
        if isinstance(node.func, (ast.Name, ast.Subscript)) and self.role(node.func) is Role.EXPERT:
            if len(node.args) != 1 or node.keywords:
                raise NotRowWise
            return self._expect(node.args[0], Role.ROWS)
        operation, arguments = operation_of(self.subject, node)
        if not arguments:
            raise NotRowWise
        first, numbers = self.role(arguments[0]), [integer(argument) for argument in arguments[1:]]
        as_tuple = len(arguments) == 2 and is_constant(arguments[1], True)
        match first, operation, numbers:
            case Role.ID | Role.COLUMN, "int" | "item", []:
                return Role.ID
            case Role.COUNT, "int" | "item", []:
                return Role.COUNT
            case Role.BATCHED_MASK, "squeeze", [0]:
                return Role.MASK
            case (Role.MASK, "where", []) | (Role.MASK, "nonzero", _) if operation == "where" or as_tuple:
                self.replacing[node] = call("{rt}.every_index", self.ids)
                return Role.INDICES
            case (Role.MASK, "sum", []) | (Role.ROWS, "numel" | "len", []) | (Role.ROWS, "size", [0]):
                return Role.COUNT
            case Role.ROWS, "tolist", [] if isinstance(arguments[0], ast.Name):
                self.replacing[node] = arguments[0]
                return Role.ROWS
            case (Role.ROWS | Role.BATCHED_ROWS, "view" | "reshape", [-1, _]) | (Role.ROWS, "unsqueeze", [-1 | 1]):
                self._expect(arguments[-1], Role.FIXED)
                return Role.ROWS
        if first in (Role.ROWS, Role.FIXED) and operation in contracts.ELEMENTWISE - {"cpu", "cuda"}:
            others = {self._expect(argument, Role.ROWS, Role.FIXED) for argument in arguments[1:]}
            return Role.ROWS if Role.ROWS in others and operation not in contracts.CASTS else first
        raise NotRowWise


def _unpermuted(subject: Subject, mask: ast.expr) -> tuple[ast.expr, list[int | None]]:
    """Return the expression that made the mask, and the order of a `permute` on the way."""
    node = origin(subject, mask)
    operation, arguments = operation_of(subject, node)
    if operation == "permute":
        return origin(subject, arguments[0]), [integer(axis) for axis in arguments[1:]]
    return node, []


def one_hot_ids(subject: Subject, mask: ast.expr) -> ast.expr | None:
    """Return the ids that the mask encodes, if `one_hot` made it."""
    operation, arguments = operation_of(subject, _unpermuted(subject, mask)[0])
    return arguments[0] if operation == "one_hot" else None


def _class_axes(subject: Subject, mask: ast.expr) -> list[int]:
    """Return the ways to name the dimension along which a result of `one_hot` has its one true entry."""
    order = _unpermuted(subject, mask)[1]
    if one_hot_ids(subject, mask) is None or (order and len(order) - 1 not in order):
        return []
    if not order:
        return [-1]
    axis = order.index(len(order) - 1)
    return [axis, axis - len(order)]

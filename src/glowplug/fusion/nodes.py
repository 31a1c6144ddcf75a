"""Questions about the nodes of a Dynamo graph, in which one operation has many spellings.

Most functions accept any argument of a node, such as a number or None, so that patterns can be
chained without checks in between.
"""

import inspect
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

# For each function that a pattern looks for, its name as a tensor method.
_OPERATION_NAMES: dict[Any, str] = {
    torch.add: "add",
    operator.add: "add",
    torch.cat: "cat",
    torch.concat: "cat",
    torch.chunk: "chunk",
    torch.div: "div",
    operator.truediv: "div",
    F.dropout: "dropout",
    torch.flatten: "flatten",
    operator.getitem: "getitem",
    torch.mean: "mean",
    torch.mul: "mul",
    operator.mul: "mul",
    torch.neg: "neg",
    operator.neg: "neg",
    torch.permute: "permute",
    torch.pow: "pow",
    operator.pow: "pow",
    torch.reshape: "reshape",
    torch.rms_norm: "rms_norm",
    F.rms_norm: "rms_norm",
    torch.rsqrt: "rsqrt",
    torch.sigmoid: "sigmoid",
    F.sigmoid: "sigmoid",
    F.silu: "silu",
    torch.split: "split",
    torch.sqrt: "sqrt",
    torch.square: "square",
    torch.squeeze: "squeeze",
    torch.stack: "stack",
    torch.sub: "sub",
    operator.sub: "sub",
    torch.transpose: "transpose",
    torch.unflatten: "unflatten",
    torch.unsqueeze: "unsqueeze",
    torch.view_as_real: "view_as_real",
}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_RESHAPES = ("reshape", "view", "flatten")
_ORDER_PRESERVING = (*_RESHAPES, "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
_IN_PLACE_OPERATORS = {
    "setitem",
    "delitem",
    "iadd",
    "iand",
    "iconcat",
    "ifloordiv",
    "ilshift",
    "imatmul",
    "imod",
    "imul",
    "ior",
    "ipow",
    "irshift",
    "isub",
    "itruediv",
    "ixor",
}
# A function from one of these modules shows by its name or arguments whether it has side effects.
_KNOWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")


def example_value(node: Any) -> Any:
    """Return the fake value that Dynamo traced a node with."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_tensor(node: Any) -> bool:
    return isinstance(example_value(node), Tensor)


def dtype_of(node: Any) -> torch.dtype | None:
    """Return the dtype of a node that is a tensor, else None."""
    value = example_value(node)
    return value.dtype if isinstance(value, Tensor) else None


def operation_name(node: Any) -> str | None:
    """Return "mul" for each of `a * b`, `torch.mul(a, b)` and `a.mul(b)`, and so on."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function":
        return _OPERATION_NAMES.get(node.target)
    return None


def match_call(node: Any, operation: str, *required: str, **defaults: Any) -> list[Any] | None:
    """Return a call's arguments in the order of the parameters, however they were passed.

    The parameters are `required` and then `defaults`. Returns None if `node` is another operation,
    or has an argument that is not among them, such as the `alpha` of an addition.
    """
    parameters = [*required, *defaults]
    if operation_name(node) != operation or len(node.args) > len(parameters):
        return None
    arguments = dict(defaults)
    arguments.update(zip(parameters, node.args, strict=False))
    arguments.update(node.kwargs)
    if set(arguments) != set(parameters):
        return None
    return [arguments[name] for name in parameters]


def match_unary(node: Any, operation: str) -> Any:
    """Return the `x` of `operation(x)`, or None."""
    arguments = match_call(node, operation, "input")
    return None if arguments is None else arguments[0]


def match_power(node: Any, exponent: float) -> Any:
    """Return the `x` of `x ** exponent`, or None."""
    arguments = match_call(node, "pow", "input", "exponent")
    if arguments is None:
        return None
    base, found_exponent = arguments
    return base if is_number(found_exponent, exponent) else None


def operands_in_either_order(node: Any, operation: str) -> Iterator[tuple[Any, Any]]:
    """Yield both orders of a commutative operation's operands, or nothing for another node."""
    arguments = match_call(node, operation, "input", "other")
    if arguments is not None:
        left, right = arguments
        yield left, right
        yield right, left


def is_number(value: Any, expected: float) -> bool:
    return isinstance(value, int | float) and value == expected


def as_constant(value: Any) -> float | None:
    """Return the value of an argument that is a number, else None.

    With `dynamic=True` a float is symbolic. Reading it makes Dynamo guard on its value.
    """
    symbol = example_value(value)
    if isinstance(symbol, torch.SymFloat) and symbol.node.has_hint():
        return float(symbol)
    return float(value) if isinstance(value, int | float) else None


def as_integer(value: Any) -> int | None:
    """The same for an integer, such as a size or the bound of a slice."""
    if isinstance(value, Node):
        value = example_value(value)
    if isinstance(value, torch.SymInt) and value.node.has_hint():
        return int(value)
    return value if isinstance(value, int) else None


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes, which may be symbolic, are equal at every call of the graph."""
    if len(first) != len(second):
        return False
    return all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def cast_input(node: Any) -> Node | None:
    """Return the input of a node that changes at most the dtype and the strides."""
    if operation_name(node) not in _CASTS or not is_tensor(node):
        return None
    source = node.args[0]
    if is_tensor(source) and example_value(source).device == example_value(node).device:
        return source
    return None


def row_preserving_input(node: Any) -> Node | None:
    """Return the input of a node that keeps its dtype, its rows and their order."""
    if operation_name(node) in _RESHAPES and node.args:
        source = node.args[0]
    else:
        source = cast_input(node) or _inactive_dropout_input(node)
    if not is_tensor(source) or dtype_of(source) != dtype_of(node):
        return None
    same_width = same_shape(example_value(source).shape[-1:], example_value(node).shape[-1:])
    return source if same_width else None


def order_preserving_input(node: Any) -> Node | None:
    """Return the input of a node that keeps its dtype, and all its values in their order."""
    if operation_name(node) in _ORDER_PRESERVING and node.args:
        source = node.args[0]
    else:
        source = cast_input(node) or _inactive_dropout_input(node)
    return source if is_tensor(source) and dtype_of(source) == dtype_of(node) else None


def _inactive_dropout_input(node: Any) -> Any:
    arguments = match_call(node, "dropout", "input", p=0.5, training=True, inplace=False)
    if arguments is None:
        return None
    source, probability, training, _ = arguments
    return source if training is False or is_number(probability, 0) else None


def reads_only_metadata(user: Node, node: Node) -> bool:
    """Whether `user` needs only the shape, dtype or device of `node`, and not its values."""
    if user.target is getattr:
        return user.args[1] in ("shape", "dtype", "device", "ndim")
    name = operation_name(user)
    if name in ("to", "type_as", "view_as", "reshape_as"):
        # As in `other.type_as(node)`.
        return user.args[0] is not node
    return name in ("size", "dim", "numel") or user.target is torch.ops.aten.sym_size.int


def module_path(node: Node) -> str:
    """Return the path of the module that a node is from, such as `mlp.up_proj`."""
    module_stack = list(node.meta.get("nn_module_stack", {}).values())
    # Dynamo names a module by an expression, such as `L['self']._modules['mlp'].up_proj`.
    expression = module_stack[-1][0] if module_stack else node.name
    names = re.findall(r"\w+", re.sub(r"^[LG]\b|\._modules\b", "", expression))
    if names[0] == "self" and len(names) > 1:
        names = names[1:]
    return ".".join(names)


def nodes_between(sources: Collection[Node], last: Node) -> set[Node]:
    """Return the nodes by which the values of `sources` reach `last`, which is among them."""
    reached = set(sources)
    node = min(sources)
    while node is not last:
        node = node.next
        if any(each in reached for each in _value_inputs(node)):
            reached.add(node)
    reached.difference_update(sources)

    found: set[Node] = set()
    pending = [last]
    while pending:
        node = pending.pop()
        if node in reached and node not in found:
            found.add(node)
            pending += _value_inputs(node)
    return found


def _value_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if not reads_only_metadata(node, source)]


def outside_users(nodes: Collection[Node]) -> list[Node]:
    """Return the other nodes that need the values of one of `nodes`, in the order that they run."""
    users: set[Node] = set()
    for node in nodes:
        users.update(user for user in node.users if not reads_only_metadata(user, node))
    return sorted(users.difference(nodes))


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of `nodes` that nothing needs.

    A node that still has users gives them only its shape, and AOTAutograd drops it later.
    """
    for node in sorted(nodes, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def is_pure(node: Node) -> bool:
    """Whether a node is known to change no tensor and no mode, so that work may move across it."""
    target: Any = node.target
    if node.op in ("placeholder", "get_attr") or target is getattr:
        return True
    if isinstance(target, torch._ops.OpOverload):
        # An op that returns nothing is called for its side effects.
        return not target._schema.is_mutable and len(target._schema.returns) > 0

    if node.op == "call_method":
        name = target
    elif getattr(target, "__module__", None) in _KNOWN_MODULES and hasattr(target, "__name__"):
        name = target.__name__
    else:
        return False
    if name.startswith("_") or name.endswith("_") or name in _IN_PLACE_OPERATORS:
        return False

    arguments = dict(node.kwargs)
    if inspect.isfunction(target):
        # `inplace` may be passed by position.
        parameters = inspect.signature(target).parameters
        arguments.update(zip(parameters, node.args, strict=False))
    if arguments.get("inplace") or arguments.get("out") is not None:
        return False
    return example_value(node) is not None

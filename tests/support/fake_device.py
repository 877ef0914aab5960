"""Compiles rewritten models on fake tensors of an accelerator, and prints what their graphs hold, as JSON.

A CPU build of torch cannot index fake CUDA tensors, so the device is torch's spare one, which has the same rules for
mixing devices. Setting it up changes the process.
"""

import json
import sys

import torch
from support import models
from support.modules import load_case
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import rewriter

DEVICE = "privateuseone"
HOST_READS = ("cond", "while_loop", "item", "tolist", "nonzero")


def model_and_call(name):
    if hasattr(models, name):
        return getattr(models, name)(), (), models.offset_calls()[0]
    case = load_case("fixable", name)
    return case.build(), case.calls()[0], {}


def moved(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=DEVICE)


def tensor_by_way_of_the_cpu(data, *, device="cpu", **options):
    """`torch.tensor` would allocate on the device, even in a fake mode."""
    return torch.as_tensor(data, **options).clone().to(device)


def tensors_of(node):
    return [value for value in tree_leaves(node.meta.get("example_value")) if isinstance(value, torch.Tensor)]


def syncs(node):
    """Whether the host waits for the device: it reads a value, or gets a copy."""
    if not any(tensor.device.type == DEVICE for source in node.all_input_nodes for tensor in tensors_of(source)):
        return False
    operation = getattr(node.target, "__name__", node.target)
    return operation in HOST_READS or (operation in ("to", "cpu") and tensors_of(node)[0].is_cpu)


def compiled(name, target):
    model, args, kwargs = model_and_call(name)
    rewriter.rewrite(model, target=target)
    mode, graphs = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True), []
    for attributes in [table for part in model.modules() for table in (part._buffers, vars(part))]:
        for key, tensor in attributes.items():
            if isinstance(tensor, torch.Tensor):
                attributes[key] = mode.from_tensor(tensor)
                vars(attributes[key]).update(vars(tensor))
    torch._dynamo.reset()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    with mode, torch.no_grad():
        args, kwargs = tree_map_only(torch.Tensor, moved, (args, kwargs))
        run = torch.compile(
            model._apply(moved), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )
        outputs = [run(*args, **kwargs) for _ in range(2)]
    parts = [part for part in graphs[0].modules() if isinstance(part, torch.fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    return {
        "graphs": len(graphs),
        "syncs": sum(map(syncs, nodes)),
        "float64": any(tensor.dtype == torch.float64 for node in nodes for tensor in tensors_of(node)),
        "devices": sorted({leaf.device.type for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)}),
    }


if __name__ == "__main__":
    torch.utils.backend_registration._setup_privateuseone_for_python_backend()
    torch.tensor = tensor_by_way_of_the_cpu
    torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT = 0  # So would operations on small constants.
    print(json.dumps({name: [compiled(name, target) for target in (None, "compile")] for name in sys.argv[1:]}))

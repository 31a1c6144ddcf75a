"""`regionally_compile`."""

import warnings
from typing import Any, TypeVar

from torch import nn

from glowplug.blocks.compiler import Compiler
from glowplug.blocks.discovery import Names, find_blocks
from glowplug.blocks.examples import Examples
from glowplug.blocks.forward import Forward

M = TypeVar("M", bound=nn.Module)


def regionally_compile(
    model: M,
    *,
    block_attrs: Names | None = None,
    example_inputs: Any = None,
    **compile_kwargs: Any,
) -> M:
    """Compile each repeated block in place, beneath its hooks, and return the model.

    block_attrs: dotted paths of the blocks, in place of what the model declares.
    example_inputs: what `warm_up` is to run the model on: a tensor, a tuple of arguments, a dict
        of keyword arguments, a list of those, or a function from a token count to any of them.
    compile_kwargs: for `torch.compile`. They take the place of those of an earlier call.
    """
    found = find_blocks(model, block_attrs, classes_first=True)
    examples = None if example_inputs is None else Examples(model, example_inputs)
    if not found.modules:
        warnings.warn(f"nothing to compile: {found.why_none}", UserWarning, stacklevel=2)
        return model
    compiler = Compiler(compile_kwargs)
    forwards = [Forward.of(block) for block in found.modules]
    compiled = {f: compiler.compile(f) for f in dict.fromkeys(each.function for each in forwards)}
    if reason := compiler.why_no_offload:
        affected = {module for block in found.modules for module in block.modules()}
        for module in model.modules():
            streamed = (forward := Forward.installed(module)) and forward.streamer
            if streamed and not affected.isdisjoint(module.modules()):
                raise ValueError(f"offloaded blocks cannot be compiled with {reason}")
    for forward in forwards:
        forward.install()
        forward.compiler, forward.compiled = compiler, compiled.get(forward.function)
    if examples is not None:
        examples.install(model)
    return model

"""Regional compile: give each repeated block to `torch.compile`, and not the whole model."""

import logging
from typing import Any, TypeVar

from torch import nn

from glowplug._util.messages import give_warning
from glowplug.blocks.compiler import BlockCompiler
from glowplug.blocks.discovery import find_blocks
from glowplug.blocks.example_inputs import ExampleInputsProvider
from glowplug.blocks.forward import BlockForward
from glowplug.blocks.names import Names
from glowplug.errors import UnsupportedWarning
from glowplug.parallel.exchange import exchange_of

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


def regionally_compile(
    model: M,
    *,
    block_attrs: Names | None = None,
    example_inputs: Any = None,
    **compile_kwargs: Any,
) -> M:
    """Compile each repeated block of a model, in place.

    Equal blocks share their graphs, so compile time does not grow with depth. A block's own hooks
    stay outside its graph. Nothing is traced until the first call. If the model has no blocks, this
    warns and changes nothing.

    Args:
        model: The model.
        block_attrs: Dotted paths of the blocks, in place of what the model declares.
        example_inputs: What `warm_up` is to run the model on, so that the blocks compile then: a
            tensor, a tuple of arguments, a dict of keyword arguments, a list of those, or a
            function from a token count to any of them.
        **compile_kwargs: For `torch.compile`. They replace those of an earlier call.

    Returns:
        `model`.

    Raises:
        TypeError: A block is a TorchScript module, or an example has the wrong type.
        ValueError: A path does not exist, `torch.compile` refuses the arguments, or the blocks are
            offloaded and the arguments ask for CUDA graphs or frozen weights.
    """
    blocks = find_blocks(model, block_attrs, prefer_classes=True)
    provider = None if example_inputs is None else ExampleInputsProvider(model, example_inputs)
    if not blocks.modules:
        give_warning(f"nothing to compile: {blocks.why_empty}", UserWarning, stacklevel=2)
        return model

    # Whatever can raise comes before the first change to the model.
    compiler = BlockCompiler(compile_kwargs)
    forwards = [BlockForward.for_module(block) for block in blocks.modules]
    compiled_functions = {}
    for forward in forwards:
        if forward.function not in compiled_functions:
            compiled_functions[forward.function] = compiler.compile(forward.function)
    conflict = compiler.offload_conflict
    if conflict is not None and _overlaps_offloaded_block(model, blocks.modules):
        raise ValueError(f"offloaded blocks cannot be compiled with {conflict}")

    if exchange_of(model) is not None and compile_kwargs.get("backend", "inductor") == "inductor":
        message = (
            "the model is split over ranks, and Inductor may order its collectives differently on "
            "each; compile it with backend=glowplug.blocks.Fusion(model)"
        )
        give_warning(message, UnsupportedWarning, stacklevel=2)

    for forward in forwards:
        forward.install()
        forward.compiler = compiler
        # Installing may change the function. That one is then wrapped at its first call.
        forward.compiled_function = compiled_functions.get(forward.function)
    if provider is not None:
        provider.install(model)
    logger.debug("%d blocks of %s will be compiled", len(forwards), type(model).__name__)
    return model


def _overlaps_offloaded_block(model: nn.Module, blocks: list[nn.Module]) -> bool:
    """Whether one of `blocks` is offloaded, holds an offloaded block or lies within one."""
    compiled_modules: set[nn.Module] = set()
    for block in blocks:
        compiled_modules.update(block.modules())
    for module in model.modules():
        forward = BlockForward.installed_on(module)
        is_offloaded = forward is not None and forward.streamer is not None
        if is_offloaded and not compiled_modules.isdisjoint(module.modules()):
            return True
    return False

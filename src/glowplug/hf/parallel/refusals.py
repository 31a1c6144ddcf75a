"""What a split model cannot do, since it would take one rank's share for the whole."""

from typing import NoReturn

from torch import nn

from glowplug.parallel.exchange import exchange_of


def check_is_whole(model: nn.Module, action: str, advice: str) -> None:
    """Raise `ValueError` if the model is split. `action` completes "cannot"."""
    if exchange_of(model) is not None:
        raise ValueError(f"a model that is split over ranks cannot {action}; {advice}")


def forbid_resizing(model: nn.Module) -> None:
    """Make `resize_token_embeddings` raise, on the model and on each model within it."""
    for module in model.modules():
        if hasattr(type(module), "resize_token_embeddings"):
            vars(module)["resize_token_embeddings"] = _refuse_resizing


def _refuse_resizing(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        "a model that is split over ranks cannot resize its vocabulary; resize the whole model, "
        "save it, and load that"
    )

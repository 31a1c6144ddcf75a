"""The flags with which `generate` and `serve` load a model."""

from typing import Annotated, Any

from typer import Argument, Option

from glowplug._util.checks import check_device
from glowplug.cli.options import parse_backend
from glowplug.formats.search import check_method
from glowplug.models.shapes import check_pdl

Model = Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")]
Dtype = Annotated[str, Option(help="bfloat16, float16 or float32.")]
KvDtype = Annotated[str | None, Option(help="The KV cache's dtype.")]
Activations = Annotated[str, Option(help="auto, a16 or quantized.")]
Device = Annotated[str | None, Option(help="Default: the GPU, if there is one.")]


def load_options(
    *, device: str | None, pdl: str, method: str | None, backend: str, **others: Any
) -> dict[str, Any]:
    """Return the keywords for `hf.load`. This checks some, before transformers is imported."""
    if device is not None and check_device(device).type == "meta":
        raise ValueError("the meta device has no values to generate from")
    check_pdl("--pdl", pdl)
    return {
        "device": device,
        "pdl": pdl,
        "method": check_method("--method", "max" if method is None else method),
        "backend": parse_backend(backend),
        **others,
    }

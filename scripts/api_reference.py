"""Build `docs/api.md` from the signatures and docstrings of the public names.

    python scripts/api_reference.py

It needs transformers and diffusers, as `glowplug.hf` and `glowplug.diffusers` do. A test fails if
the committed page is out of date.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
import types
import typing
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"

INTRODUCTION = """\
# API reference

This page lists every public function and class, with its docstring. The manual writes `gp` for
`glowplug`. The [glossary](glossary.md) defines the terms.

<!-- scripts/api_reference.py writes this page. Edit the docstrings, and run it. -->"""

# Everything that these modules export is public.
MODULES = (
    "glowplug",
    "glowplug.hf",
    "glowplug.diffusers",
    "glowplug.decoder",
    "glowplug.blocks",
    "glowplug.extend",
    "glowplug.testing",
    "glowplug.backends.b12x",
    "glowplug.errors",
)
SINGLE_NAMES = ("glowplug.models.Settings", "glowplug.formats.producers.read_quantization")

# These return objects whose attributes are public, although their classes are not exported.
FUNCTIONS_WITH_RESULTS = (
    "glowplug.freeze",
    "glowplug.select",
    "glowplug.start_warm_up",
    "glowplug.warm_up",
    "glowplug.WeightManager.reload",
    "glowplug.backends.b12x.probe",
)

# These classes have more members, which are for the rest of the package and not for users.
MEMBERS_FOR_USERS = {
    "AttentionSpec": ("group_size", "to_dict"),
    "GemmSpec": ("to_dict",),
    "MoeSpec": ("to_dict",),
    "Linear": ("forward", "selection"),
    "MoE": ("forward", "selection"),
    "PagedAttention": ("forward", "write", "selection"),
    "PagedCache": (),
    "Selection": ("spec", "backend", "rejected", "routes", "route_for", "notes"),
    "Freeze": ("misses", "on_miss", "save_profile"),
}

LINE_LENGTH = 100
SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Warns):\n", re.MULTILINE)
SECTIONS_OF_PROSE = ("Returns", "Yields")
NAMED_ENTRY = re.compile(r"(?P<names>[\w*.]+(?:, [\w*.]+)*): (?P<text>.*)")


def format_annotation(annotation: Any) -> str:
    """Spell a type with short names. Its `repr` would differ between versions of Python."""
    if isinstance(annotation, str):
        return annotation
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    if annotation is None or annotation is types.NoneType:
        return "None"
    if annotation is Ellipsis:
        return "..."
    if isinstance(annotation, list):
        return f"[{', '.join(map(format_annotation, annotation))}]"

    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(format_annotation, arguments))
    if origin is typing.Literal:
        return " | ".join(map(format_default, arguments))
    if origin is typing.Annotated:
        return format_annotation(arguments[0])
    if arguments:
        return f"{format_annotation(origin)}[{', '.join(map(format_annotation, arguments))}]"
    if getattr(annotation, "__module__", None) == "torch":
        return f"torch.{annotation.__name__}"
    return getattr(annotation, "__name__", str(annotation))


def format_default(value: Any) -> str:
    """Spell a plain value. Any other has a `repr` that may change from run to run."""
    if isinstance(value, str):
        return f'"{value}"'
    if value is None or value == () or isinstance(value, int | float | torch.dtype):
        return repr(value)
    return "..."


def format_parameter(parameter: inspect.Parameter) -> str:
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
    text = stars.get(parameter.kind, "") + parameter.name
    if parameter.annotation is not parameter.empty:
        text += f": {format_annotation(parameter.annotation)}"
    if parameter.default is not parameter.empty:
        text += f" = {format_default(parameter.default)}"
    return text


def format_signature(name: str, function: Any) -> str:
    """Return a code block with the signature, on one line if it fits."""
    signature = inspect.signature(function)
    parameters: list[str] = []
    has_star = False
    for parameter in signature.parameters.values():
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            parameters.append("*")
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL):
            has_star = True
        parameters.append(format_parameter(parameter))

    result = ""
    if function.__name__ != "__init__" and signature.return_annotation is not signature.empty:
        result = f" -> {format_annotation(result_type(function))}"
    text = f"{name}({', '.join(parameters)}){result}"
    if len(text) > LINE_LENGTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        text = f"{name}(\n{lines}){result}"
    return f"```text\n{text}\n```"


def result_type(function: Any) -> Any:
    """Return the type of a call's result. Under `@contextmanager`, that is not the annotation."""
    annotation = inspect.signature(function).return_annotation
    is_wrapped_generator = inspect.isgeneratorfunction(getattr(function, "__wrapped__", None))
    if is_wrapped_generator and typing.get_args(annotation):
        return AbstractContextManager[typing.get_args(annotation)[0]]
    return annotation


def format_docstring(thing: Any) -> str:
    """Turn a Google-style docstring into Markdown."""
    docstring = inspect.cleandoc(thing.__doc__ or "")
    # A dataclass or a named tuple with no docstring is given its signature as one.
    if inspect.isclass(thing) and docstring.startswith(f"{thing.__name__}("):
        return ""
    prose, *sections = SECTION_HEADING.split(docstring)
    parts = [prose.strip()]
    for heading, text in zip(sections[::2], sections[1::2], strict=True):
        # A section ends at the first line that is not indented.
        body, *following_prose = re.split(r"\n(?=\S)", text, maxsplit=1)
        parts.append(format_section(heading, textwrap.dedent(body).strip()))
        parts += [each.strip() for each in following_prose]
    return join_paragraphs(parts)


def format_section(heading: str, body: str) -> str:
    if heading in SECTIONS_OF_PROSE:
        return f"**{heading}:** {body}"
    lines = []
    for line in body.splitlines():
        entry = NAMED_ENTRY.fullmatch(line)
        if entry:
            names = ", ".join(f"`{name}`" for name in entry["names"].split(", "))
            lines.append(f"- {names}: {entry['text']}")
        else:
            lines.append(f"  {line.strip()}".rstrip())
    return f"**{heading}:**\n\n" + "\n".join(lines)


def join_paragraphs(paragraphs: list[str]) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").partition(".")[0] == "glowplug"


def is_for_users(cls: type, member_name: str) -> bool:
    if cls.__name__ in MEMBERS_FOR_USERS:
        return member_name in MEMBERS_FOR_USERS[cls.__name__]
    return not member_name.startswith("_")


def documented_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties that have a docstring, inherited ones included."""
    members = {}
    for base in reversed([base for base in cls.__mro__ if is_ours(base)]):
        for name, member in vars(base).items():
            if isinstance(member, classmethod | staticmethod):
                member = member.__func__
            is_code = inspect.isfunction(member) or isinstance(member, property | cached_property)
            if is_code and member.__doc__ and is_for_users(cls, name):
                members[name] = member
    return members


def describe_members(cls: type) -> list[str]:
    paragraphs = []
    for name, member in documented_members(cls).items():
        paragraphs.append(f"#### `{cls.__name__}.{name}`")
        if inspect.isfunction(member):
            paragraphs.append(format_signature(name, member))
        paragraphs.append(format_docstring(member))
    return paragraphs


def describe_class(name: str, cls: type) -> list[str]:
    paragraphs = []
    has_constructor = inspect.isfunction(cls.__init__) and is_ours(cls.__init__)
    if has_constructor:
        paragraphs.append(format_signature(name, cls.__init__))
    if issubclass(cls, BaseException):
        paragraphs.append(f"A kind of `{cls.__base__.__name__}`.")
    paragraphs.append(format_docstring(cls))
    if has_constructor:
        paragraphs.append(format_docstring(cls.__init__))
    return paragraphs + describe_members(cls)


def describe(name: str, thing: Any) -> list[str]:
    if inspect.isclass(thing):
        return describe_class(name, thing)
    if inspect.isfunction(inspect.unwrap(thing)):
        return [format_signature(name, thing), format_docstring(thing)]
    if typing.get_origin(thing):
        return [f"The type `{format_annotation(thing)}`."]
    return []


def describe_result(path: str) -> list[str]:
    """Describe what a function returns. Users never construct it, so it gets no signature."""
    cls = returned_class(path)
    paragraphs = [f"### `{cls.__name__}`", f"From `{path}`.", format_docstring(cls)]
    if dataclasses.is_dataclass(cls) and "Attributes:" not in (cls.__doc__ or ""):
        names = [field.name for field in dataclasses.fields(cls) if is_for_users(cls, field.name)]
        paragraphs.append("**Attributes:** " + ", ".join(f"`{name}`" for name in names))
    return paragraphs + describe_members(cls)


def public_names() -> dict[str, list[str]]:
    """Return the public names, by module."""
    names = {}
    for path in MODULES:
        module = importlib.import_module(path)
        if hasattr(module, "__all__"):
            exported = module.__all__
        else:
            exported = [name for name, thing in vars(module).items() if is_ours(thing)]
        names[path] = sorted(exported, key=str.lower)
    for path in SINGLE_NAMES:
        module_path, _, name = path.rpartition(".")
        names[module_path] = [name]
    return names


def returned_class(path: str) -> type:
    """Return the class of a function's result, or of what its `with` statement yields."""
    annotation = result_type(pkgutil.resolve_name(path))
    arguments = typing.get_args(annotation)
    return arguments[0] if arguments else annotation


def build() -> str:
    """Return the text of the page."""
    names = public_names()
    contents = [f"- [`{module}`](#{module.replace('.', '')})" for module in names]
    contents.append("- [Returned objects](#returned-objects)")
    paragraphs = [INTRODUCTION, "\n".join(contents)]

    first_paths: dict[int, str] = {}
    for module, members in names.items():
        paragraphs.append(f"## `{module}`")
        things = {name: pkgutil.resolve_name(f"{module}.{name}") for name in members}
        # An object with several names is described under the one that it was defined with.
        for name, thing in things.items():
            if getattr(thing, "__name__", name) == name:
                first_paths.setdefault(id(thing), f"{module}.{name}")
        for name, thing in things.items():
            path = f"{module}.{name}"
            paragraphs.append(f"### `{path}`")
            first_path = first_paths.setdefault(id(thing), path)
            if first_path != path:
                anchor = first_path.replace(".", "").lower()
                paragraphs.append(f"The same as [`{first_path}`](#{anchor}).")
                continue
            paragraphs += describe(name, thing)

    paragraphs.append("## Returned objects")
    paragraphs.append("The functions above return these. You do not import or construct them.")
    for path in FUNCTIONS_WITH_RESULTS:
        paragraphs += describe_result(path)
    return join_paragraphs(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build())
    print(f"Wrote {PAGE}")

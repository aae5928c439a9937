"""Resolving a layer selector to module paths."""

import difflib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from libre_plug.errors import ConversionError

type SelectorEntry = str | nn.Module | type | Callable[[str, nn.Module], bool]
type Selector = SelectorEntry | Sequence[SelectorEntry]


def select_blocks(model: nn.Module, selector: Selector, *, allow_nested: bool = False) -> list[str]:
    """Return the paths that `selector` matches, in the model's order, or raise all its faults.

    With `allow_nested` they may lie inside each other, and the model itself has the path "".
    """
    modules = {name: m for name, m in model.named_modules(remove_duplicate=False) if name}
    entries = list(selector) if isinstance(selector, list | tuple | set) else [selector]
    matches = [
        {""} if allow_nested and (entry is model or entry == "") else _match_entry(entry, modules)
        for entry in entries
    ]
    faults = [
        _describe_unmatched(entry, model, modules)
        for entry, paths in zip(entries, matches, strict=True)
        if not paths
    ]
    names = [name for name in ("", *modules) if any(name in paths for paths in matches)]
    faults += [
        f"'{inner}' lies inside '{outer}'. Select one of the two."
        for outer in names
        for inner in names
        if not allow_nested and inner.startswith(outer + ".")
    ]
    if not entries:
        faults.append("The selector is empty. Name at least one block.")
    if faults:
        raise ConversionError("\n".join(faults))
    return names


def _match_entry(entry: object, modules: dict[str, nn.Module]) -> set[str]:
    if isinstance(entry, str):
        return {name for name in modules if name == entry or _match_glob(name, entry)}
    if isinstance(entry, nn.Module):
        return {name for name, module in modules.items() if module is entry}
    if isinstance(entry, type):
        return {name for name, module in modules.items() if isinstance(module, entry)}
    if callable(entry):
        return {name for name, module in modules.items() if entry(name, module)}
    raise ConversionError(
        f"{entry!r} is not a selector. Use a name, a glob, a module, a class, "
        "a predicate (name, module), or a list of those."
    )


def _match_glob(name: str, pattern: str) -> bool:
    """As in a shell, `*` stays within one level: "layer4.*" matches the children of layer4."""
    parts, patterns = name.split("."), pattern.split(".")
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns, strict=True))


def _describe_unmatched(entry: object, model: nn.Module, modules: dict[str, nn.Module]) -> str:
    if entry is model or entry == "":
        return "The model itself can be selected only for a mean field. Select a block inside it."
    label = f"The given {type(entry).__name__}" if isinstance(entry, nn.Module) else repr(entry)
    similar = difflib.get_close_matches(entry, modules, 4, 0.5) if isinstance(entry, str) else []
    if similar:
        return f"{label} matches no module. Did you mean {', '.join(map(repr, similar))}?"
    children = ", ".join(repr(name) for name, _ in model.named_children())
    return f"{label} matches no module. Choose from model.named_modules(); the top has {children}."

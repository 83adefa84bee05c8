"""Write api.md, beside this file, from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

import torchhdr
from torchhdr.core.solution import Solution
from torchhdr.estimators.imputer import TableImputer
from torchhdr.estimators.saving import SavedEstimator
from torchhdr.estimators.supervised import Classifier, Regressor
from torchhdr.impute import masks
from torchhdr.impute.base import ImputationLayer
from torchhdr.impute.factor_layer import FactorLayer

PAGE = Path(__file__).with_name("api.md")
_BASES = (SavedEstimator, Regressor, Classifier, TableImputer, ImputationLayer, FactorLayer)
_MASKS = ["mcar", "mar", "mnar_logistic", "mnar_self_masking", "mnar_quantile"]
_HOOKS = {*dir(LightningModule), *dir(LightningDataModule)} - {"forward"}
_SECTION = re.compile(r"^(\w+):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^([\w*][\w*, ]*): ", re.MULTILINE)
_TABLE = re.compile(r"^===.*\n(?:.+\n)+", re.MULTILINE)


def public_names() -> dict[str, dict[str, Any]]:
    """Give the classes and functions under each heading."""
    packages = (torchhdr, torchhdr.lightning, torchhdr.metrics, torchhdr.sparse)
    found = {p.__name__: {name: getattr(p, name) for name in sorted(p.__all__)} for p in packages}
    found[masks.__name__] = {name: getattr(masks, name) for name in _MASKS}
    found["Shared types"] = {c.__name__: c for c in (*_BASES, Solution)}
    return {
        heading: {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}
        for heading, things in found.items()
    }


def signature(name: str, thing: Any) -> str:
    """Give the arguments, without annotations, which each Python prints in its own way."""
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return f"{name}{inspect.Signature(bare)}"


def fields(cls: Any) -> str:
    """Quote a named tuple's fields, with their comments."""
    lines = (line.strip() for line in inspect.getsource(cls).splitlines())
    return "\n".join(line for line in lines if line.partition(":")[0] in cls._fields)


def prose(docstring: str | None, linked: set[str]) -> str:
    """Turn a docstring in Google's style into Markdown."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        return f"**{title}**\n\n" + _ENTRY.sub(r"- `\1`: ", body).replace("\n    ", " ") + "\n\n"

    def link(match: re.Match[str]) -> str:
        owner = next((part for part in match[1].split(".") if part in linked), None)
        return f"[`{match[1]}`](#{owner.lower()})" if owner else f"`{match[1]}`"

    text = _TABLE.sub(r"```text\n\g<0>```\n", inspect.cleandoc(docstring or "") + "\n")
    text = re.sub(r":\w+:`([\w.]+)`", link, _SECTION.sub(section, text))
    return re.sub(r"(?<!`)``(?!`)", "`", text).strip()


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """Give the methods and properties that torchhdr defines for its users."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        for wrapper in ("fget", "fn", "__func__"):
            member = getattr(member, wrapper, member)
        module = getattr(member, "__module__", None) or ""
        own = module.startswith("torchhdr.") and not module.startswith("torchhdr.core")
        if not (own and inspect.isfunction(member)) or name[0] == "_" or name in _HOOKS:
            continue
        # The class's own docstring tells of the rest.
        if member.__doc__ or (name != "forward" and inspect.getdoc(getattr(cls, name))):
            yield name, member


def entry(name: str, thing: Any, linked: set[str], shown: dict[Any, str]) -> Iterator[str]:
    """Give the paragraphs on one name. ``shown`` says where each method has been described."""
    is_record = hasattr(thing, "_fields")
    yield f"### {name}"
    if is_record:
        yield f"```python\n{fields(thing)}\n```"
    elif thing not in _BASES:
        head = textwrap.fill(signature(name, thing), 96, subsequent_indent="    ")
        yield f"```python\n{head}\n```"
    yield prose(thing.__doc__, linked)
    if is_record or not inspect.isclass(thing):
        return
    if "Args:" in (options := thing.__init__.__doc__ or ""):
        yield prose(options, linked).removeprefix("Set the options.\n\n")
    earlier: dict[str, list[str]] = {}
    for label, member in members(thing):
        if (owner := shown.setdefault(member, name)) != name:
            earlier.setdefault(owner, []).append(f"`{label}`")
        else:
            is_property = isinstance(inspect.getattr_static(thing, label), property)
            head = label if is_property else signature(label, member)
            body = prose(inspect.getdoc(getattr(thing, label)), linked)
            yield f"- `{head}`\n\n{textwrap.indent(body, '  ')}"
    for owner, labels in earlier.items():
        yield f"- {', '.join(labels)}: as in [`{owner}`](#{owner.lower()})."


def render() -> str:
    """Give the whole page."""
    groups = public_names()
    shown = {member: base.__name__ for base in _BASES[::-1] for _, member in members(base)}
    linked = {name for things in groups.values() for name in things}
    parts = ["# API reference", "`make api` writes this page from the docstrings."]
    for heading, things in groups.items():
        parts += [f"## {heading}", ", ".join(f"[`{name}`](#{name.lower()})" for name in things)]
        for name, thing in things.items():
            parts += entry(name, thing, linked, shown)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")

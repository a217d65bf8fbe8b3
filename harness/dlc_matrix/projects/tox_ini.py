"""Evaluates the settings of one environment in tox's INI format: factors, inheritance and substitutions."""

import os
import re
from collections.abc import Collection, Iterator

Sections = dict[str, dict[str, str]]
_ALIASES = {"set_env": "setenv", "env_list": "envlist"}
_CONDITION = re.compile(r"([\w.!{},\s-]+?):(?:\s+(.*)|$)")
_REFERENCE = re.compile(r"\{\[([^\]]+)\]([\w-]+)\}")
_VARIABLE = re.compile(r"\{env:(\w+)(?::([^{}]*))?\}")


def expand_names(text: str) -> Iterator[str]:
    """Expand "py{311,312}-test, lint" into separate names."""
    for name in re.findall(r"(?:\{[^{}]*\}|[^\s,{}])+", text):
        if not (group := re.search(r"\{([^{}]*)\}", name)):
            yield name
            continue
        for choice in re.sub(r"\s", "", group[1]).split(","):
            span = re.fullmatch(r"(\d{1,3})-(\d{1,3})", choice)
            for part in map(str, range(int(span[1]), int(span[2]) + 1)) if span else [choice]:
                yield from expand_names(name[: group.start()] + part + name[group.end() :])


def find_named_sections(sections: Sections) -> dict[str, str]:
    """Return the section of each environment that has one."""
    own = (title for title in sections if title.startswith("testenv:"))
    return {name: title for title in own for name in expand_names(title.removeprefix("testenv:"))}


def list_env_names(sections: Sections) -> list[str]:
    core = sections.get("tox") or sections.get("tox:tox") or {}
    return list(expand_names(re.sub(r"#.*", "", _get_value(core, "env_list") or "")))


def find_conditional_factors(sections: Sections) -> set[str]:
    lines = (line.strip() for section in sections.values() for value in section.values() for line in value.split("\n"))
    return {factor for line in lines if (match := _CONDITION.match(line)) for factor in re.findall(r"[\w.]+", match[1])}


def evaluate_setting(sections: Sections, name: str, factors: Collection[str], key: str) -> list[str]:
    own = find_named_sections(sections).get(name, "")
    bases = re.findall(r"[^\s,]+", sections.get(own, {}).get("base", "testenv"))
    for title in (own, *(base if base in sections else f"testenv:{base}" for base in bases)):
        if _get_value(sections.get(title, {}), key) is not None:
            return list(_evaluate(sections, title, key, factors, ()))
    return []


def substitute(text: str) -> str:
    """Apply the substitutions that do not depend on tox's own directories. The project's directory becomes "."."""
    text = _VARIABLE.sub(lambda match: os.environ.get(match[1], match[2] or ""), text.replace("{/}", "/"))
    return re.sub(r"\{(toxinidir|tox_root)\}", ".", text)


def _get_value(section: dict[str, str], key: str) -> str | None:
    return section.get(key, section.get(_ALIASES.get(key, key)))


def _evaluate(
    sections: Sections, title: str, key: str, factors: Collection[str], seen: tuple[tuple[str, str], ...]
) -> Iterator[str]:
    if (title, key) in seen:
        raise ValueError(f"{{[{title}]{key}}} refers to itself")
    value = _get_value(sections.get(title, {}), key)
    if value is None and title.startswith("testenv:"):
        value = _get_value(sections.get("testenv", {}), key)
    if value is None:
        raise ValueError(f"{{[{title}]{key}}} does not exist")

    def referenced(match: re.Match[str]) -> str:
        return "\n".join(_evaluate(sections, match[1], match[2].lower(), factors, (*seen, (title, key))))

    for raw in value.replace("\\\n", " ").split("\n"):
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        if condition := _CONDITION.fullmatch(line):
            line = (condition[2] or "") if _holds(condition[1], factors) else ""
        yield from filter(None, _REFERENCE.sub(referenced, line).split("\n"))


def _holds(condition: str, factors: Collection[str]) -> bool:
    return any(
        all((factor.lstrip("!") in factors) != factor.startswith("!") for factor in alternative.split("-"))
        for alternative in expand_names(condition)
    )

"""A session's selectable settings, in whichever of ACP's three forms the agent offers them."""

from collections.abc import Mapping

import attrs

from buzzactors.acp.messages import Choices
from buzzactors.base.text import Json, dig, objects


@attrs.frozen
class Selector:
    choices: Choices
    method: str
    params: Json
    value_field: str

    def showing(self, value: str) -> "Selector":
        return attrs.evolve(self, choices=attrs.evolve(self.choices, current=value))


def offered(selectors: Mapping[str, Selector], category: str) -> tuple[str, ...]:
    return selectors[category].choices.offered if category in selectors else ()


def modes_for_guests(selectors: Mapping[str, Selector]) -> tuple[str, ...]:
    """With Copilot's `allow_all` on, none of its modes asks."""
    for selector in selectors.values():
        if selector.params.get("configId") == "allow_all" and selector.choices.current != "off":
            return ()
    return offered(selectors, "mode")


def selectors(result: object) -> dict[str, Selector]:
    """By category, from the result of new, load or resume. Config options outrank older forms."""
    found = {}
    for category, id_field in (("model", "modelId"), ("mode", "id")):
        title = category.title()
        if listed := objects(dig(result, f"{category}s", f"available{title}s")):
            current = str(dig(result, f"{category}s", f"current{title}Id"))
            choices = Choices(current, tuple(str(item.get(id_field)) for item in listed))
            found[category] = Selector(choices, f"session/set_{category}", {}, f"{category}Id")
    for option in reversed(objects(dig(result, "configOptions"))):
        id = option.get("configId") or option.get("id")
        values = tuple(
            str(item.get("value"))
            for entry in objects(option.get("options"))
            for item in objects(entry.get("options")) or [entry]  # options may come in groups
        )
        choices = Choices(str(option.get("currentValue")), values)
        selector = Selector(choices, "session/set_config_option", {"configId": id}, "value")
        found[str(option.get("category") or id)] = selector
    return found

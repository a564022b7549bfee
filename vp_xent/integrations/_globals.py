"""Replace names in another library's modules, for the patches that act on the whole process."""

import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from vp_xent.integrations._patching import check_options

OPTIONS = "memory_budget", "host_sync", "backend"


class GlobalPatch:
    """Remembers what it has replaced in `library`. `tested` names the releases known to work."""

    def __init__(self, library: str, tested: str) -> None:
        self._library, self._tested = library, tested
        self._originals: dict[tuple[ModuleType, str], Any] = {}
        self.options: dict[str, Any] = {}

    def require(self, module: ModuleType, name: str, method: str, like: Callable[..., Any]) -> None:
        """Raise unless `module.name`, or its `method`, has the parameters that `like` has.

        An older release may lack the optional parameters at the end of that list.
        """
        found = self._originals.get((module, name), getattr(module, name, None))
        found = getattr(found, method, None) if method else found
        wanted = _parameters(like)
        required = sum(each.default is each.empty for each in wanted.values())
        names = list(_parameters(found)) if callable(found) else None
        if names is None or names != list(wanted)[: max(len(names), required)]:
            raise RuntimeError(
                f"vp_xent cannot patch this release of {self._library}: it expects "
                f"{module.__name__}.{name} to take ({', '.join(wanted)}). The patch is tested with "
                f"{self._library} {self._tested}"
            )

    def apply(self, names: Iterable[tuple[ModuleType, str, Any]], options: dict[str, Any]) -> None:
        """Put each value in its module. The options that an earlier call has set remain."""
        check_options(options, OPTIONS)
        self.options |= options
        for module, name, value in names:
            self._originals.setdefault((module, name), getattr(module, name))
            setattr(module, name, value)

    def undo(self) -> None:
        for (module, name), value in self._originals.items():
            setattr(module, name, value)
        self._originals, self.options = {}, {}


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if name not in ("ctx", "self")}

"""Starts the probe once torch has been imported. Every Python process of the job pays for this file: keep it small."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PACKAGE = "_whyhang_probe"


def _start() -> None:
    try:
        import importlib.util

        folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        spec: Any = importlib.util.spec_from_file_location(PACKAGE, os.path.join(folder, "__init__.py"))
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        importlib.import_module(PACKAGE + ".hooks").install()
    except Exception:  # The supervisor sees a process without a probe, and says so.
        pass


class _TorchFinder:
    """Stays until the import really runs, since a program may call `find_spec("torch")` first."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if not hasattr(getattr(spec, "loader", None), "get_filename"):
            return spec
        run_module = spec.loader.exec_module

        def exec_module(module: "Any") -> None:
            del spec.loader.exec_module
            run_module(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _start()

        spec.loader.exec_module = exec_module
        return spec

    def invalidate_caches(self) -> None:
        pass


if sys.version_info >= (3, 6) and os.path.isdir(os.environ.get("WHYHANG_PROBE_DIR", "")):
    if "torch" in sys.modules:
        _start()
    else:
        sys.meta_path.insert(0, _TorchFinder())

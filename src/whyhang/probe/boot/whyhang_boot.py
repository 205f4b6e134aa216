"""Starts the probe once torch has been imported. Every Python process of the job pays for this file: keep it small."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PACKAGE = "_whyhang_probe"


def _has_moved() -> bool:
    """srun takes the environment to other nodes, which may see the folder too. Their pids mean nothing here."""
    home = os.environ.get("WHYHANG_PROBE_HOME")
    if not home or not os.path.exists("/proc/self/ns/pid"):
        return False
    with open("/proc/sys/kernel/random/boot_id") as stream:
        return home != stream.read().strip() + os.readlink("/proc/self/ns/pid")


def _start() -> None:
    try:
        if _has_moved():
            return
        import importlib.util

        folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        spec: Any = importlib.util.spec_from_file_location(PACKAGE, os.path.join(folder, "__init__.py"))
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        importlib.import_module(PACKAGE + ".hooks").install()
    except Exception:  # The supervisor sees a process without a probe, and says so.
        pass


def _is_a_file_loader(loader: object) -> bool:
    return any(kind.__name__ == "FileLoader" for kind in type(loader).__mro__)


class _TorchFinder:
    """Stays until the import really runs, since a program may call `find_spec("torch")` first."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch" or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        loader: Any = getattr(spec, "loader", None)
        # Other import hooks ask again and wrap the answer. Their loaders, and shared ones, are not ours to change.
        if not _is_a_file_loader(loader) or "exec_module" in vars(loader):
            return spec
        run_module = loader.exec_module

        def exec_module(module: "Any") -> None:
            vars(loader).pop("exec_module", None)
            run_module(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _start()

        loader.exec_module = exec_module
        return spec

    def invalidate_caches(self) -> None:
        pass


if sys.version_info >= (3, 6) and os.path.isdir(os.environ.get("WHYHANG_PROBE_DIR", "")):
    if "torch" in sys.modules:
        _start()
    else:
        sys.meta_path.insert(0, _TorchFinder())

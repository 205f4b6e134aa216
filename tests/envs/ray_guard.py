"""Refuses to import Ray where there is a route out of the machine.

Ray 2.61 asks the clouds' metadata addresses where it is, even with usage statistics off. tests/build-envs has every
interpreter of the one environment that holds Ray run `install` as it starts.
"""

import sys

# `import ray` loads this before it can start anything. Libraries that only look for `ray` never ask for it.
RAYS_CORE = "ray._raylet"


def routed_interfaces():
    """The names of the interfaces that a route of this network namespace leads through."""
    with open("/proc/net/route") as table:
        names = {line.split()[0] for line in table.readlines()[1:]}
    try:
        with open("/proc/net/ipv6_route") as table:
            return names | {line.split()[-1] for line in table}
    except FileNotFoundError:
        return names


class RayGuard:
    """An import finder that finds nothing, and so leaves the import to the others unless it raises."""

    def find_spec(self, name, path=None, target=None):
        if name == RAYS_CORE and routed_interfaces() - {"lo"}:
            raise RuntimeError(
                "The tests' Ray runs only in a network namespace that has nothing but loopback. "
                "Put ONLY_LOOPBACK, of tests/harness.py, before the command."
            )


def install():
    sys.meta_path.insert(0, RayGuard())

"""Reads frames that the job also looks at, and prints whether they are as it left them. Runs on Python 3.6.

Its argument is the probe's module that reads them. It needs no torch.
"""

import gc
import runpy
import sys
import threading
import weakref

variables_of = runpy.run_path(sys.argv[1])["variables_of"]


def read_from_another_thread(frame):
    found = {}
    reader = threading.Thread(target=lambda: found.update(variables_of(frame)))
    reader.start()
    reader.join()
    return found


def callers_variables():
    return sys._getframe(1).f_locals


def keeps_its_variables(rate):
    settings = callers_variables()
    settings["note"] = "added by the job"
    later = 2
    before = dict(settings)
    found = read_from_another_thread(sys._getframe())
    assert (found["rate"], found["later"]) == (rate, later)
    assert "found" not in found
    return set(settings) - {"before", "found"} == set(before) - {"before"} and settings["rate"] == rate


def has_cells(argument, plain):
    def inner():
        own = 4
        return read_from_another_thread(sys._getframe()), argument, made_here, own

    def unused():
        return not_yet

    made_here = 3
    inside, outside = inner()[0], read_from_another_thread(sys._getframe())
    not_yet = 5
    numbers = [{name: value for name, value in one.items() if type(value) is int} for one in (inside, outside)]
    return numbers == [{"argument": 1, "made_here": 3, "own": 4}, {"argument": 1, "plain": 2, "made_here": 3}]


def frees_at_once():
    tensor = threading.Event()
    reference = weakref.ref(tensor)
    assert read_from_another_thread(sys._getframe()).pop("tensor") is tensor
    del tensor
    return reference() is None


def survives_a_profiler():
    def profiled(number):
        return number

    sys.setprofile(lambda frame, event, _: event == "call" and read_from_another_thread(frame))
    try:
        return profiled(7) == 7
    finally:
        sys.setprofile(None)


def outlives_its_call():
    def counting(limit):
        yield from range(limit)

    generator = counting(3)
    next(generator)
    frame = generator.gi_frame
    suspended = variables_of(frame)
    list(generator)
    variables_of(frame)
    frame.clear()
    return suspended == {"limit": 3} and not variables_of(frame)


gc.disable()
print(keeps_its_variables(0.01), has_cells(1, 2), frees_at_once(), survives_a_profiler(), outlives_its_call())

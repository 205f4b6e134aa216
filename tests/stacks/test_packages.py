"""A cause that lies in a third-party package comes with that package's name, version and line."""

import os
import time

import pytest
from harness import PYTHON

from whyhang.collect.packages import find_packages
from whyhang.model import Frame, Process, Thread

SITE = "env/lib/python3.11/site-packages"
CODE = "import threading\n\ndef fetch():\n    threading.Event().wait()\n"


def installed(folder, name, version, *files):
    record = "".join(f"{file},sha256=0,1\n" for file in files)
    metadata = f"{folder}/{name.replace('-', '_')}-{version}.dist-info"
    return {f"{metadata}/METADATA": f"Name: {name}\nVersion: {version}\n", f"{metadata}/RECORD": record}


BESIDE_TRL = {"fork/trl/__init__.py": "", **installed(SITE, "trl", "1.12.0", "trl/__init__.py")}
LAYOUTS = {
    "another name": (
        f"{SITE}/PIL/image.py",
        {f"{SITE}/PIL/__init__.py": "", **installed(SITE, "pillow", "11.0.0", "PIL/__init__.py")},
        ("pillow", "11.0.0"),
    ),
    "a shared namespace": (
        f"{SITE}/google/cloud/storage/blob.py",
        {
            f"{SITE}/google/cloud/storage/__init__.py": "",
            **installed(SITE, "google", "3.0", "google/search/__init__.py"),
            **installed(SITE, "google-cloud-storage", "2.18", "google/cloud/storage/__init__.py"),
        },
        ("google-cloud-storage", "2.18"),
    ),
    "one file": (f"{SITE}/six.py", installed(SITE, "six", "1.17.0", "six.py"), ("six", "1.17.0")),
    "Debian's": (
        "lib/dist-packages/yaml/loader.py",
        {
            "lib/dist-packages/yaml/__init__.py": "",
            "lib/dist-packages/PyYAML-6.0.egg-info/PKG-INFO": "Name: PyYAML\nVersion: 6.0\n",
            "lib/dist-packages/PyYAML-6.0.egg-info/top_level.txt": "_yaml\nyaml\n",
        },
        ("PyYAML", "6.0"),
    ),
    "pip's --target": (
        "extra/trl/grpo.py",
        {"extra/trl/__init__.py": "", **installed("extra", "trl", "1.12.0", "trl/__init__.py")},
        ("trl", "1.12.0"),
    ),
    "a checkout": (
        "fork/src/trl/trainer/grpo.py",
        {
            "fork/src/trl/__init__.py": "",
            "fork/pyproject.toml": '[tool.other]\nversion = "9"\n[project]\nname = "trl"\nversion = "1.13.0.dev0"\n',
        },
        ("trl", "1.13.0.dev0"),
    ),
    "one inside the project": (
        "project/vendor/trl/grpo.py",
        {"project/vendor/trl/__init__.py": '__version__ = "0.9"\n'},
        ("trl", "0.9"),
    ),
    "a copy of an installed one": ("fork/trl/grpo.py", {**BESIDE_TRL, f"{SITE}/trl/grpo.py": CODE}, ("trl", "1.12.0")),
    "a changed copy": ("fork/trl/grpo.py", {**BESIDE_TRL, f"{SITE}/trl/grpo.py": "pass"}, ("trl", None)),
    "one with no version": ("fork/trl/grpo.py", {"fork/trl/__init__.py": ""}, ("trl", None)),
    "the project's own": ("project/src/mine/data.py", {"project/src/mine/__init__.py": '__version__ = "0.1"\n'}, None),
    "the project's helpers": ("project/tools/mine/data.py", {"project/tools/mine/__init__.py": ""}, None),
    "a loose module": ("elsewhere/data.py", {}, None),
}


def packages_in(folder, file, files, age_s=None):
    for name, text in {file: CODE, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    caller = Frame(str(folder / SITE / "caller.py"), 1, "call")
    stack = (Frame(str(folder / file), 4, "fetch"), caller, Frame(str(folder / "project/train.py"), 9, "<module>"))
    packages = find_packages([Process(threads=(Thread(stack),), age_s=age_s)], str(folder / "runs"), secrets=())
    return [package for package in packages if not package.holds(caller)]


@pytest.mark.parametrize(("file", "files", "release"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_version_is_read_from_the_files_around_a_package(tmp_path, file, files, release):
    packages = packages_in(tmp_path, file, files)
    assert [(package.name, package.version) for package in packages] == ([release] if release else [])
    assert all(package.lines[0].text == "threading.Event().wait()" for package in packages)


def test_a_package_that_was_upgraded_under_the_job_has_no_version(tmp_path):
    (package,) = packages_in(tmp_path, *LAYOUTS["another name"][:2], age_s=600)
    assert (package.name, package.version, package.lines) == ("pillow", None, ())


@pytest.mark.parametrize("command", ["run", "attach"])
def test_a_wait_inside_a_package_is_shown_there(box, command):
    files = {f"{SITE}/shards/__init__.py": CODE, **installed(SITE, "shard-client", "2.1", "shards/__init__.py")}
    for name, text in files.items():
        os.utime(box.write(name, text), (time.time() - 60,) * 2)
    job = box.write("job.py", f"import sys; sys.path.append({str(box.folder / SITE)!r})\nimport shards\nshards.fetch()")
    if command == "run":
        look = box.run(PYTHON, job).wait()
    else:
        look = box.whyhang("attach", box.start(PYTHON, job).popen.pid, "--patience", "3").wait()

    file = str(box.folder / SITE / "shards/__init__.py")
    place = {"file": file, "line": 4, "function": "fetch", "text": "threading.Event().wait()"}
    assert look.finding["in_library"] == {"name": "shard-client", "version": "2.1", **place}, look.stderr
    assert "In shard-client 2.1, at shards/__init__.py:4, in fetch" in look.stdout + look.stderr
    assert [culprit["rank"] for culprit in look.finding["culprits"] if culprit["pid"]] == [None]
    assert "NVIDIA driver" not in str(look.report["gaps"])

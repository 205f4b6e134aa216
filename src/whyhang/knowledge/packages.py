"""Whose code a file is: the user's, or which library's."""

import functools
import re
import sys

from whyhang.model import Frame, Stack

OF_NOTEBOOKS = frozenset({"ipykernel", "IPython", "jupyter_client", "traitlets", "tornado", "zmq"})
FRAMEWORKS = frozenset({
    "torch", "torchvision", "torchmetrics", "torchdata", "lightning", "pytorch_lightning", "lightning_fabric",
    "lightning_utilities", "accelerate", "transformers", "datasets", "deepspeed", "apex", "ray", "tqdm", "numpy",
    "filelock", "wandb", "tensorboard", "tensorboardX", "horovod", "triton", "uvloop", "uvicorn", "starlette",
    "fastapi", "anyio", "aiohttp", "httpx", "httpcore", "requests", "urllib3", "websockets", "grpc",
    "ipykernel_launcher", *OF_NOTEBOOKS,
})  # fmt: skip
LAUNCHERS = frozenset({"torchrun", "accelerate", "deepspeed"})
_INSTALLED = re.compile(r".*(?:site|dist)-packages/([^/.]+)")
_STDLIB = re.compile(r"/lib(?:64)?/python\d\.\d+t?/|^<frozen |^<string>$")
_OF_DATASETS = re.compile(
    r"datasets/(?:(?:arrow_\w+|builder|dataset_dict|iterable_dataset|load|data_files|fingerprint|table)\.py"
    r"|(?:download|features|formatting|packaged_modules|utils)/)"
)
"""Many projects have a `datasets` folder of their own. These are the modules of Hugging Face's, 2.x to 4.x."""
_TORCH_CHECKOUT = re.compile(r"/torch/(?:distributed|nn|autograd|utils|optim|cuda|_\w+)[/.]")


@functools.lru_cache(maxsize=8192)
def package_of(file: str) -> str | None:
    """The library that a file is in: "stdlib", "torch" and so on. None for the user's own code."""
    if "/whyhang/probe/" in file:
        return "whyhang"
    if installed := _INSTALLED.match(file):
        return installed[1]
    if _STDLIB.search(file):
        return "stdlib"
    if _TORCH_CHECKOUT.search(file):
        return "torch"
    folder, _, name = file.rpartition("/")
    if name in LAUNCHERS and (not folder or folder.endswith("bin")):
        return "torch" if name == "torchrun" else name
    top = file.partition("/")[0].removesuffix(".py")  # py-spy shortens paths to the top-level package.
    if top in FRAMEWORKS and (top != "datasets" or _OF_DATASETS.match(file)):
        return top
    return "stdlib" if top in sys.stdlib_module_names and top not in ("test", "code") else None


def user_frames(stack: Stack) -> Stack:
    """The user's frames; for a project that is itself installed, those outside the well-known libraries."""
    own = tuple(frame for frame in stack if package_of(frame.file) is None)
    return own or tuple(f for f in stack if package_of(f.file) not in (*FRAMEWORKS, "stdlib", "whyhang"))


def user_frame(stack: Stack) -> Frame | None:
    return next(iter(user_frames(stack)), None)

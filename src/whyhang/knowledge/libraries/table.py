"""One row for each library, scheduler and launcher that whyhang knows. `schema.py` explains the fields.

The order of the rows matters twice:

- Advice is tried in it, so an outer framework comes before the one that it uses.
- Rank variables are tried in it. `mpirun` inside an allocation passes on Slurm's variables, so Slurm comes after MPI.

Frames are those of CPython 3.6 to 3.14, torch 1.3 to 2.14, Lightning 2.6, uvicorn 0.58, aiohttp 3.14, AnyIO 4 and
grpcio 1.86.
"""

from whyhang.knowledge.libraries import advice
from whyhang.knowledge.libraries.schema import BackgroundThread, Function, Launcher, Library, RankVariables

TORCHRUN_RUN_ID = "TORCHELASTIC_RUN_ID"
"""The environment variable that torchrun's agent gives to each rank that it starts."""
LOADER_WORKER_LOOP = Function("data/_utils/worker.py", "_worker_loop")
"""The main loop of a DataLoader's worker process."""
_PROCESS_QUEUE_GET = Function("multiprocessing/queues.py", "get")
_LIGHTNING_OBSERVER = Function("launchers/subprocess_script.py", "run")

LIBRARIES = (
    # Training frameworks.
    Library(
        name="Lightning",
        packages=("lightning", "pytorch_lightning", "lightning_fabric"),
        background_threads=(BackgroundThread(runs=_LIGHTNING_OBSERVER, rests_in=_LIGHTNING_OBSERVER),),
        defers_to_a_launcher_if="LOCAL_RANK",  # `LightningEnvironment.creates_processes_externally`.
        advice=advice.LIGHTNING,
    ),
    Library(name="TorchMetrics", packages=("torchmetrics",), advice=advice.TORCHMETRICS),
    Library(name="Transformers", packages=("transformers",), advice=advice.TRANSFORMERS),
    Library(
        name="Accelerate",
        packages=("accelerate",),
        launcher=Launcher(
            scripts=("accelerate", "accelerate-launch"),
            files=("accelerate/commands/",),
            has_torchrun_options=True,
            option_synonyms={
                "num_machines": "nnodes",
                "machine_rank": "node_rank",
                "main_process_ip": "master_addr",
                "main_process_port": "master_port",
            },
        ),
        advice=advice.ACCELERATE,
    ),
    Library(
        name="DeepSpeed",
        packages=("deepspeed",),
        launcher=Launcher(
            scripts=("deepspeed",),
            modules=("deepspeed.launcher.launch",),
            files=("deepspeed/launcher/",),
        ),
        advice=advice.DEEPSPEED,
    ),
    Library(
        name="torch",
        packages=("torch",),
        only_relays=True,
        launcher=Launcher(
            scripts=("torchrun",),
            modules=("torch.distributed.run", "torch.distributed.launch"),
            files=("torch/distributed/run.py", "torch/distributed/launch.py", "torch/distributed/launcher/api.py"),
            launch_id_variables=(TORCHRUN_RUN_ID,),
            has_torchrun_options=True,
        ),
        helper_programs=("torch_shm_manager",),
        task_names=("pt_",),
        background_threads=(
            BackgroundThread(runs=LOADER_WORKER_LOOP, rests_in=_PROCESS_QUEUE_GET),
            BackgroundThread(
                runs=Function("data/_utils/pin_memory.py", "_pin_memory_loop"),
                rests_in=_PROCESS_QUEUE_GET,
            ),
        ),
        task_runners=(LOADER_WORKER_LOOP,),
        advice=advice.TORCH,
    ),
    Library(name="Horovod", packages=("horovod",), launcher=Launcher(files=("horovod/runner/",))),
    # `programs.py` tells Ray's daemons from its workers.
    Library(name="Ray", packages=("ray",), only_relays=True, has_native_callbacks=True, task_names=("ray::",)),
    # Launchers and schedulers that are not written in Python.
    Library(
        name="Open MPI",
        launcher=Launcher(
            rank_variables=RankVariables(
                rank="OMPI_COMM_WORLD_RANK",
                world_size="OMPI_COMM_WORLD_SIZE",
                local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
            ),
        ),
    ),
    Library(
        name="MPICH and other users of PMI",
        launcher=Launcher(rank_variables=RankVariables(rank="PMI_RANK", world_size="PMI_SIZE")),
    ),
    Library(
        name="Slurm",
        launcher=Launcher(
            remote_clients=("srun",),
            rank_variables=RankVariables(rank="SLURM_PROCID", world_size="SLURM_NTASKS", node_count="SLURM_NNODES"),
            launch_id_variables=("SLURM_JOB_ID", "SLURM_STEP_ID"),
        ),
    ),
    # The standard library has no packages here: `package_of` knows it by its folder.
    Library(
        name="Python",
        # joblib has a copy of multiprocessing's trackers.
        helper_programs=(
            r"from [\w.]+\.(?:resource|semaphore)_tracker import main\b.*",
            r"-m [\w.]+\.resource_tracker",
        ),
        task_names=("python",),
        background_threads=(
            BackgroundThread(
                runs=Function("multiprocessing/queues.py", "_feed"),
                rests_in=Function("threading.py", "wait"),
            ),
            BackgroundThread(
                runs=Function("multiprocessing/resource_sharer.py", "_serve"),
                rests_in=Function("socket.py", "accept"),
            ),
        ),
        request_handlers=(Function("socketserver.py", "finish_request"),),
        task_runners=(
            Function("futures/thread.py", "run"),
            Function("futures/process.py", "_process_worker"),
            Function("multiprocessing/pool.py", "worker"),
        ),
    ),
    # Logging, notebooks and debuggers.
    Library(
        name="Weights & Biases",
        packages=("wandb",),
        is_logging=True,
        helper_programs=("wandb-core", r"wandb-service\b.*", "-m wandb service"),
    ),
    Library(name="tqdm", packages=("tqdm",), only_relays=True, is_logging=True),
    Library(name="TensorBoard", packages=("tensorboard", "tensorboardX"), is_logging=True),
    Library(name="MLflow", packages=("mlflow",), is_logging=True, is_well_known=False),
    Library(name="ClearML", packages=("clearml",), is_logging=True, is_well_known=False),
    Library(name="Comet", packages=("comet_ml",), is_logging=True, is_well_known=False),
    Library(name="Sentry", packages=("sentry_sdk",), is_logging=True, is_well_known=False),
    Library(
        name="Jupyter",
        packages=("ipykernel", "IPython", "jupyter_client", "traitlets", "tornado", "zmq"),
        only_relays=True,
        is_notebook=True,
    ),
    Library(name="ipykernel's main module", packages=("ipykernel_launcher",)),
    Library(name="debugpy", packages=("debugpy",), is_debugger=True, is_well_known=False),
    # Servers and their clients.
    Library(
        name="uvicorn", packages=("uvicorn",), only_relays=True, request_handlers=(Function("_impl.py", "run_asgi"),)
    ),
    Library(
        name="aiohttp",
        packages=("aiohttp",),
        only_relays=True,
        request_handlers=(Function("aiohttp/web_protocol.py", "_handle_request"),),
    ),
    Library(
        name="gRPC",
        packages=("grpc",),
        only_relays=True,
        has_native_callbacks=True,
        request_handlers=(
            Function("grpc/_server.py", "_call_behavior"),
            Function("grpc/_server.py", "_take_response_from_response_iterator"),
            Function("aio/server.pyx.pxi", "_handle_rpc"),
        ),
    ),
    Library(
        name="FastAPI",
        packages=("fastapi", "starlette"),
        only_relays=True,
        # Starlette 1.11 can stream an answer from a task of its own.
        request_handlers=(Function("starlette/responses.py", "stream_response"),),
    ),
    Library(name="HTTPX", packages=("httpx", "httpcore"), only_relays=True),
    Library(name="Requests", packages=("requests", "urllib3"), only_relays=True),
    Library(name="websockets", packages=("websockets",), only_relays=True),
    Library(
        name="AnyIO",
        packages=("anyio",),
        only_relays=True,
        # FastAPI runs a handler that is not `async` on a thread of AnyIO's.
        request_handlers=(Function("anyio/_backends/_asyncio.py", "run"),),
    ),
    Library(name="uvloop", packages=("uvloop",), only_relays=True),
    # Libraries of which it is enough to know that they are not the user's code.
    Library(name="torchvision", packages=("torchvision",)),
    Library(name="TorchData", packages=("torchdata",)),
    Library(name="Lightning Utilities", packages=("lightning_utilities",)),
    Library(name="Hugging Face Datasets", packages=("datasets",)),
    Library(name="Apex", packages=("apex",)),
    Library(name="Triton", packages=("triton",)),
    Library(name="NumPy", packages=("numpy",), only_relays=True),
    Library(name="filelock", packages=("filelock",), only_relays=True),
)

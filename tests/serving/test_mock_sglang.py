"""The probe's rows for SGLang, on a mock whose names are those of 1.0.1 and whose two ranks spin as its source does."""

from harness import PYTHON

SCHEDULER = """
    import os, time
    from types import SimpleNamespace as Fields
    from sglang.srt.managers.scheduler_components.request_receiver import recv_requests

    class Scheduler:
        def __init__(self):
            self.waiting_queue, self.chunked_reqs, self.prefill_launched_reqs, self.running_reqs = [], [], [], []
            self.grammar_manager = Fields(grammar_queue=[])
            self.pause_state = Fields(paused=False)

        def run_event_loop(self):
            self.process_batch_result(Fields(forward_mode=Fields(name="EXTEND"), reqs=[1], extend_num_tokens=7), None)
            while True:
                self.waiting_queue += recv_requests()
                self.on_idle()

        def on_idle(self):
            time.sleep(0.0005)

        def process_batch_result(self, batch, result):
            pass

        _record_scheduler_state_for_paused_engine = send_control_output = on_idle

    def run_scheduler_process(rank):
        import torch.distributed as dist
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        Scheduler().run_event_loop()
"""
RECEIVER = """
    import os, torch, torch.distributed as dist

    def recv_requests():
        count = torch.zeros(1, dtype=torch.long)
        if dist.get_rank() == 0 and os.path.exists("request"):
            os.remove("request")
            count += 1
        dist.broadcast(count, 0)
        return ["a request"] * int(count)
"""
TOKENIZER = """
    import time
    from types import SimpleNamespace as Fields

    class TokenizerManager:
        def __init__(self):
            self.rid_to_state = {}

        def accept(self, age_s):
            times = Fields(created_time=time.perf_counter() - age_s)
            self.rid_to_state["id"] = Fields(finished=False, time_stats=times)
"""
JOB = """
    import os, time, torch
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    torch.multiprocessing.start_processes(run_scheduler_process, nprocs=2, join=False, start_method="fork")
    manager = TokenizerManager()
    while not os.path.exists("rest"):
        time.sleep(0.1)
    time.sleep(10)  # Well beyond the patience.
    print("rested")
    while not os.path.exists("ask"):
        time.sleep(0.1)
    manager.accept(age_s=600)
    open("request", "w").close()
    time.sleep(1000)
"""


def test_empty_broadcasts_are_neither_progress_nor_a_hang_until_a_request_waits(box):
    box.write("site-packages/sglang/__init__.py", "")
    managers = "site-packages/sglang/srt/managers"
    box.write(f"{managers}/scheduler.py", SCHEDULER)
    box.write(f"{managers}/scheduler_components/request_receiver.py", RECEIVER)
    box.write(f"{managers}/tokenizer_manager.py", TOKENIZER)
    options = ["--on-hang", "stop", "--patience", "4", "--debug"]
    run = box.run(PYTHON, box.write("job.py", JOB), options=options, env={"PYTHONPATH": "site-packages"})
    run.wait_for_text("by rule engine_has_no_request")
    box.write("rest", "")
    run.wait_for_text("rested")
    assert run.report.get("verdict") != "hung"

    box.write("ask", "")
    assert (run.status, run.finding["cause"], run.finding["culprit_ranks"]) == (124, "busy_loop", []), run.stderr
    assert "1 request waits" in run.finding["summary"] and "10 min" in run.finding["summary"]
    assert not [gap for gap in run.report["gaps"] if "sglang" in gap["what"]]

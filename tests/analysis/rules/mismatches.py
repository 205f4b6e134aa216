"""Jobs whose ranks make calls that cannot pair, in the order of the rules that decide them."""

from analysis.rules.case import Case

CASES = [
    Case(
        name="a kernel of one of two ranks never ends",
        rule="blocked_on_own_gpu",
        ranks=2,
        culprits=[1],
        backend="nccl",
        source="""
            for step in range(4):
                if rank == 1 and step == 2:
                    endless_kernel()
                loss.item()
                all_reduce()
        """,
    ),
    Case(
        name="one rank's data check never comes back",
        rule="blocked_on_own_gpu",
        ranks=4,
        culprits=[0],
        backend="nccl",
        source="""
            def check_batch():
                endless_kernel()
                loss.item()

            broadcast()
            loss.item()
            if rank == 0:
                check_batch()
            all_gather()
            loss.item()
        """,
    ),
    Case(
        name="two of five hang in a kernel between layers",
        rule="blocked_on_own_gpu",
        ranks=5,
        culprits=[2, 4],
        backend="nccl",
        source="""
            for layer in range(3):
                all_gather()
                if layer == 1 and rank in (2, 4):
                    endless_kernel()
                    loss.item()
                reduce_scatter()
            loss.item()
        """,
    ),
    Case(
        name="most ranks wait in a kernel that may be a collective",
        rule="unknown_wait",
        near_miss_of=["blocked_on_own_gpu"],
        ranks=3,
        culprits=[],
        backend="nccl",
        source="""
            all_reduce()
            skips_it = rank == 0
            if not skips_it:
                endless_kernel()
                loss.item()
            all_gather()
            loss.item()
        """,
    ),
    Case(
        name="one rank leaves out a replayed graph",
        rule="unknown_wait",
        ranks=4,
        culprits=[],
        backend="nccl",
        source="""
            for step in range(5):
                barrier()
                if step == 3 and rank != 2:
                    endless_kernel()
                loss.item()
        """,
    ),
    Case(
        name="two groups of hosts wait on two lines",
        rule="unknown_wait",
        ranks=5,
        culprits=[],
        backend="nccl",
        source="""
            broadcast()
            if rank < 2:
                endless_kernel()
                loss.item()
            elif rank < 4:
                endless_kernel()
                loss.item()
            reduce_scatter()
            loss.item()
        """,
    ),
    Case(
        name="a logging thread is first on one rank",
        rule="threads_race",
        ranks=3,
        culprits=[],
        source="""
            def log():
                all_gather()

            if rank == 2:
                in_thread(log)
            barrier()
        """,
    ),
    Case(
        name="a checkpoint shares the default group",
        rule="threads_race",
        ranks=2,
        culprits=[],
        source="""
            for step in range(6):
                if step == 4 + rank:
                    async_save()
                all_reduce()
        """,
    ),
    Case(
        name="an averaging thread is first on most ranks",
        rule="threads_race",
        ranks=4,
        culprits=[],
        source="""
            data = new_group()
            broadcast(data)
            if rank != 1:
                in_thread(lambda: all_reduce(data, size=64))
            reduce_scatter(data)
        """,
    ),
    Case(
        name="one rank gathers first",
        rule="minority_without_lines",
        ranks=3,
        culprits=[1],
        backend="nccl",
        seen_by="records_without_lines",
        source="""
            all_reduce()
            if rank == 1:
                all_gather()
            all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="two ranks have larger buckets",
        rule="minority_without_lines",
        ranks=6,
        culprits=[4, 5],
        backend="nccl",
        seen_by="records_without_lines",
        source="""
            for step in range(5):
                reduce_scatter(size=16 if rank > 3 and step == 3 else 8)
                loss.item()
        """,
    ),
    Case(
        name="two equal sides",
        rule="minority_without_lines",
        ranks=2,
        culprits=[],
        backend="nccl",
        seen_by="records_without_lines",
        source="""
            if rank == 0:
                broadcast()
            else:
                barrier()
            loss.item()
        """,
    ),
    Case(
        name="one rank has a short last batch",
        rule="other_size",
        near_miss_of=["threads_race", "unknown_wait"],
        ranks=3,
        culprits=[2],
        source="""
            all_gather(size=5 if rank == 2 else 8)
        """,
    ),
    Case(
        name="one of two changes its size",
        rule="other_size",
        near_miss_of=["minority_without_lines"],
        ranks=2,
        culprits=[0],
        backend="nccl",
        source="""
            for step in range(5):
                all_reduce(size=12 if rank == 0 and step == 3 else 8)
                loss.item()
        """,
    ),
    Case(
        name="one line gathers two tensors, and one rank's second is like its first",
        rule="other_size",
        ranks=2,
        culprits=[1],
        source="""
            for epoch in range(4):
                all_reduce()
                for size in (8, 8 if rank == 1 and epoch == 3 else 16):
                    all_gather(size=size)
        """,
    ),
    Case(
        name="two shards of a subgroup are padded",
        rule="other_size",
        ranks=6,
        culprits=[1, 2],
        source="""
            shards = new_group(1, 2, 3, 4, 5)

            def reduce(is_padded):
                reduce_scatter(shards, size=16 if is_padded else 8)

            if rank > 0:
                reduce(is_padded=rank < 3)
            barrier()
        """,
    ),
    Case(
        name="one rank has one more layer",
        rule="one_iteration_too_many",
        ranks=2,
        culprits=[1],
        source="""
            for step in range(9):
                layers = 4 if rank == 1 and step == 5 else 3
                for layer in range(layers):
                    all_gather()
                barrier()
        """,
    ),
    Case(
        name="most ranks decode one more token",
        rule="one_iteration_too_many",
        ranks=3,
        culprits=[0, 1],
        source="""
            def generate(tokens):
                while tokens:
                    broadcast()
                    tokens -= 1

            for prompt in range(9):
                generate(3 if rank < 2 and prompt == 4 else 2)
                all_gather()
        """,
    ),
    Case(
        name="one rank accumulates one more microbatch",
        rule="one_iteration_too_many",
        ranks=4,
        culprits=[3],
        backend="nccl",
        source="""
            for step in range(9):
                microbatches = 3 if rank == 3 and step == 6 else 2
                for microbatch in range(microbatches):
                    all_gather()
                    reduce_scatter()
                all_reduce(size=1)
                loss.item()
        """,
    ),
    Case(
        name="one of two has a short shard",
        rule="ran_out_of_work",
        ranks=2,
        culprits=[0],
        source="""
            batches = 5 if rank == 0 else 7
            for step in range(batches):
                all_reduce()
            barrier()
        """,
    ),
    Case(
        name="most ranks stop early",
        rule="ran_out_of_work",
        ranks=4,
        culprits=[1, 2, 3],
        backend="nccl",
        source="""
            for step in range(9):
                is_done = rank > 0 and step == 3
                if is_done:
                    break
                reduce_scatter()
                loss.item()
            all_gather()
            loss.item()
        """,
    ),
    Case(
        name="one rank has one layer fewer",
        rule="ran_out_of_work",
        near_miss_of=["one_iteration_too_many"],
        ranks=3,
        culprits=[2],
        source="""
            for step in range(9):
                layers = 2 if rank == 2 and step == 5 else 3
                for layer in range(layers):
                    all_gather()
                barrier()
        """,
    ),
    Case(
        name="one of two runs a hook twice",
        rule="not_there_yet",
        ranks=2,
        culprits=[1],
        source="""
            for step in range(9):
                hooks = [all_gather] * (2 if rank == 1 and step == 5 else 1)
                [hook() for hook in hooks]
                reduce_scatter()
        """,
    ),
    Case(
        name="one of three retries a call",
        rule="not_there_yet",
        ranks=3,
        culprits=[0],
        source="""
            def gather():
                all_gather()

            for step in range(9):
                broadcast()
                list(map(lambda attempt: gather(), range(2 if rank == 0 and step == 6 else 1)))
                all_reduce()
        """,
    ),
    Case(
        name="half of the ranks run a shared module again",
        rule="not_there_yet",
        ranks=4,
        culprits=[2, 3],
        source="""
            def shared(_):
                all_gather(size=32)

            for epoch in range(2):
                for step in range(4):
                    inputs = [1, 2] if rank > 1 and (epoch, step) == (1, 2) else [1]
                    outputs = [shared(one) for one in inputs]
                    barrier()
        """,
    ),
    Case(
        name="one of two skips a bad batch",
        rule="skipped_usual_call",
        near_miss_of=["not_there_yet"],
        ranks=2,
        culprits=[1],
        source="""
            for step in range(9):
                broadcast()
                is_bad = rank == 1 and step == 5
                if is_bad:
                    continue
                all_reduce()
        """,
    ),
    Case(
        name="most ranks skip the gradients",
        rule="skipped_usual_call",
        ranks=4,
        culprits=[0, 1, 2],
        backend="nccl",
        source="""
            for step in range(9):
                all_gather()
                is_finite = rank == 3 or step != 6
                if is_finite:
                    reduce_scatter()
                all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="a skipped call pairs wrongly until the end",
        rule="skipped_usual_call",
        near_miss_of=["ran_out_of_work"],
        ranks=3,
        culprits=[2],
        source="""
            def average_gradients(is_empty):
                if is_empty:
                    return
                all_reduce()

            for step in range(12):
                all_reduce()
                average_gradients(is_empty=rank == 2 and step == 6)
            barrier()
        """,
    ),
    Case(
        name="only rank 0 gathers a metric",
        rule="minority",
        ranks=3,
        culprits=[0],
        source="""
            if rank == 0:
                all_gather()
            barrier()
        """,
    ),
    Case(
        name="one rank misses the first evaluation",
        rule="minority",
        ranks=4,
        culprits=[3],
        source="""
            def evaluate():
                all_gather()

            def train():
                all_reduce()

            for step in range(9):
                run = evaluate if step == 6 and rank != 3 else train
                run()
        """,
    ),
    Case(
        name="two ranks use another collective",
        rule="minority",
        near_miss_of=["other_size", "skipped_usual_call"],
        ranks=5,
        culprits=[1, 4],
        backend="nccl",
        source="""
            uses_sharding = rank in (1, 4)
            if uses_sharding:
                reduce_scatter(size=16)
            else:
                all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="one of two saves a best model",
        rule="unusual_call",
        near_miss_of=["minority", "skipped_usual_call"],
        ranks=2,
        culprits=[0],
        source="""
            for step in range(9):
                all_reduce()
                is_best = rank == 0 and step == 5
                if is_best:
                    barrier()
        """,
    ),
    Case(
        name="half of the ranks switch their strategy",
        rule="unusual_call",
        ranks=4,
        culprits=[2, 3],
        backend="nccl",
        source="""
            def replicated():
                all_reduce()

            def sharded():
                reduce_scatter()

            for step in range(9):
                reduce = sharded if rank > 1 and step == 4 else replicated
                reduce()
                loss.item()
        """,
    ),
    Case(
        name="one of a pair resends its weights",
        rule="unusual_call",
        ranks=3,
        culprits=[2],
        source="""
            pair = new_group(1, 2)
            for step in range(9):
                if rank > 0:
                    all_gather(pair)
                    has_drifted = rank == 2 and step == 7
                    if has_drifted:
                        broadcast(pair)
            barrier()
        """,
    ),
    Case(
        name="rank 0 of two logs a reduced loss",
        rule="call_under_rank_test",
        near_miss_of=["unusual_call"],
        ranks=2,
        culprits=[0],
        source="""
            if rank == 0:
                all_reduce()
            barrier()
        """,
    ),
    Case(
        name="the upper half gathers in a helper",
        rule="call_under_rank_test",
        ranks=4,
        culprits=[2, 3],
        backend="nccl",
        source="""
            def report():
                all_gather()

            for step in range(3):
                if rank >= 2 and step == 1:
                    report()
                all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="a helper returns early on all ranks but the first",
        rule="call_under_rank_test",
        ranks=2,
        culprits=[0],
        source="""
            def save():
                if rank != 0:
                    return
                all_gather()

            broadcast()
            save()
            all_reduce()
        """,
    ),
    Case(
        name="both had often skipped a batch together",
        rule="jumped_over_usual_call",
        near_miss_of=["call_under_rank_test", "unusual_call"],
        ranks=2,
        culprits=[1],
        source="""
            for step in range(16):
                broadcast()
                is_empty = step % 3 != 0 or (rank == 1 and step == 12)
                if is_empty:
                    continue
                all_reduce()
        """,
    ),
    Case(
        name="half of the ranks return on an overflow",
        rule="jumped_over_usual_call",
        ranks=4,
        culprits=[0, 1],
        source="""
            def update(overflowed):
                if overflowed:
                    return
                reduce_scatter()

            for step in range(9):
                all_gather()
                update(overflowed=step == 1 or (rank < 2 and step == 6))
                barrier()
        """,
    ),
    Case(
        name="a handler goes on with the next batch",
        rule="jumped_over_usual_call",
        ranks=2,
        culprits=[0],
        backend="nccl",
        source="""
            for step in range(9):
                all_gather()
                try:
                    assert step != 2 and (rank, step) != (0, 7)
                except AssertionError:
                    continue
                all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="one of two skips at the third step",
        rule="rarer_call",
        near_miss_of=["jumped_over_usual_call"],
        ranks=2,
        culprits=[0],
        source="""
            for step in range(5):
                broadcast()
                is_bad = rank == 0 and step == 2
                if is_bad:
                    continue
                all_reduce()
        """,
    ),
    Case(
        name="half of the ranks evaluate out of schedule",
        rule="rarer_call",
        ranks=4,
        culprits=[2, 3],
        source="""
            for step in range(12):
                all_reduce()
                is_due = step == 3 or (rank > 1 and step == 8)
                if is_due:
                    all_gather()
        """,
    ),
    Case(
        name="one of two leaves out a clip that was seldom left out",
        rule="rarer_call",
        ranks=2,
        culprits=[1],
        backend="nccl",
        source="""
            def step_once(needs_clipping):
                reduce_scatter()
                if needs_clipping:
                    all_reduce(size=1)
                all_gather()
                loss.item()

            for step in range(9):
                step_once(needs_clipping=step != 1 and (rank, step) != (1, 6))
        """,
    ),
    Case(
        name="two ranks take the arms of one branch",
        rule="equal_sides",
        near_miss_of=["minority"],
        ranks=2,
        culprits=[],
        source="""
            is_resuming = rank == 1
            if is_resuming:
                broadcast()
            else:
                barrier()
        """,
    ),
    Case(
        name="half of the ranks make a call at the first step",
        rule="equal_sides",
        near_miss_of=["call_under_rank_test", "rarer_call"],
        ranks=4,
        culprits=[],
        backend="nccl",
        source="""
            has_labels = rank < 2
            if has_labels:
                all_gather()
            all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="two calls that were equally common",
        rule="equal_sides",
        near_miss_of=["rarer_call"],
        ranks=2,
        culprits=[],
        source="""
            def small():
                all_reduce()

            def large():
                reduce_scatter()

            for step in range(9):
                broadcast()
                shift = rank if step == 4 else 0
                reduce = [small, large][(step + shift) % 2]
                reduce()
        """,
    ),
    Case(
        name="one host is an item behind",
        rule="hosts_wait_for_gpus",
        ranks=3,
        culprits=[1],
        backend="nccl",
        seen_by="stacks",
        source="""
            if rank == 1:
                endless_kernel()
            loss.item()
            all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="only rank 0 logs the loss",
        rule="hosts_wait_for_gpus",
        ranks=4,
        culprits=[],
        backend="nccl",
        seen_by="stacks",
        source="""
            endless_kernel()
            if rank == 0:
                print(loss.item())
            all_gather()
            loss.item()
        """,
    ),
    Case(
        name="half of the hosts wait in a helper",
        rule="hosts_wait_for_gpus",
        ranks=4,
        culprits=[],
        backend="nccl",
        seen_by="stacks",
        source="""
            def clip():
                loss.item()

            endless_kernel()
            is_large = rank < 2
            if is_large:
                clip()
            loss.item()
        """,
    ),
    Case(
        name="three sides",
        rule="stacks_cannot_tell",
        near_miss_of=["hosts_wait_for_gpus"],
        ranks=3,
        culprits=[],
        seen_by="stacks",
        source="""
            if rank == 0:
                broadcast()
            elif rank == 1:
                all_gather()
            else:
                barrier()
        """,
    ),
    Case(
        name="a lone rank in a subgroup may be the victim",
        rule="stacks_cannot_tell",
        ranks=4,
        culprits=[],
        seen_by="stacks",
        source="""
            pair = new_group(0, 1)
            has_tokens = rank == 0
            if has_tokens:
                all_gather(group=pair)
            all_reduce()
        """,
    ),
    Case(
        name="two halves that no test of the rank explains",
        rule="stacks_cannot_tell",
        ranks=6,
        culprits=[],
        seen_by="stacks",
        source="""
            for step in range(4):
                is_best = rank < 3 and step == 2
                if is_best:
                    barrier()
                all_reduce()
        """,
    ),
    Case(
        name="stacks show a lone rank under a test of the rank",
        rule="minority",
        near_miss_of=["stacks_cannot_tell"],
        ranks=4,
        culprits=[0],
        seen_by="stacks",
        source="""
            pair = new_group(0, 1)
            if rank == 0:
                all_gather(group=pair)
            all_reduce()
        """,
    ),
    Case(
        name="one host waits for its GPU after the loop",
        rule="ran_out_of_work",
        near_miss_of=["hosts_wait_for_gpus"],
        ranks=3,
        culprits=[2],
        backend="nccl",
        seen_by="stacks",
        source="""
            batches = 2 if rank == 2 else 4
            for step in range(batches):
                all_reduce()
                loss.item()
            barrier()
            loss.item()
        """,
    ),
]

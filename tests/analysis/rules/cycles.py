"""Jobs whose groups and transfers wait for each other, in the order of the rules that decide them."""

from analysis.rules.case import Case

CASES = [
    Case(
        name="an empty batch skips the gradients",
        rule="missed_usual_call_on_gpu",
        ranks=2,
        culprits=[1],
        backend="nccl",
        source="""
            gradients = new_group()
            for step in range(9):
                is_empty = rank == 1 and step == 5
                if not is_empty:
                    all_reduce(gradients)
                all_gather()
                loss.item()
        """,
    ),
    Case(
        name="one corner of a mesh skips its data group",
        rule="missed_usual_call_on_gpu",
        ranks=4,
        culprits=[2],
        backend="nccl",
        source="""
            tensor = [new_group(0, 1), new_group(2, 3)][rank // 2]
            data = [new_group(0, 2), new_group(1, 3)][rank % 2]
            for step in range(9):
                all_gather(tensor)
                overflowed = rank == 2 and step == 6
                if not overflowed:
                    reduce_scatter(data)
                all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="the first stage drops a send",
        rule="missed_usual_call_on_gpu",
        ranks=3,
        culprits=[0],
        backend="nccl",
        source="""
            for step in range(9):
                is_short = rank == 0 and step == 4
                if rank > 0:
                    recv(rank - 1)
                if rank < 2 and not is_short:
                    send(rank + 1)
                all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="one rank skips a call at the first step",
        rule="queued_past_the_call",
        near_miss_of=["missed_usual_call_on_gpu"],
        ranks=3,
        culprits=[2],
        backend="nccl",
        source="""
            experts = new_group()
            has_tokens = rank != 2
            if has_tokens:
                all_gather(experts)
            all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="one rank adds a call for its metrics",
        rule="queued_past_the_call",
        ranks=4,
        culprits=[0],
        backend="nccl",
        source="""
            metrics = new_group()
            for step in range(4):
                if rank == 0 and step == 1:
                    broadcast(metrics)
                all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="one of a pair skips what the other pairs made",
        rule="queued_past_the_call",
        ranks=6,
        culprits=[3],
        backend="nccl",
        source="""
            tensor = [new_group(0, 1), new_group(2, 3), new_group(4, 5)][rank // 2]
            is_cached = rank == 3
            if not is_cached:
                reduce_scatter(tensor)
            all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="a short shard",
        rule="left_the_loop",
        ranks=3,
        culprits=[1],
        source="""
            data = new_group()
            batches = 4 if rank == 1 else 6
            for step in range(batches):
                all_reduce(data)
            barrier()
        """,
    ),
    Case(
        name="early stopping on one rank",
        rule="left_the_loop",
        ranks=2,
        culprits=[0],
        source="""
            data = new_group()
            for step in range(9):
                has_converged = rank == 0 and step == 2
                if has_converged:
                    break
                reduce_scatter(data)
            all_gather()
        """,
    ),
    Case(
        name="a function that drains a stream returns early",
        rule="left_the_loop",
        ranks=4,
        culprits=[3],
        source="""
            shards = new_group()

            def drain(left):
                while left:
                    all_gather(shards)
                    all_reduce(shards)
                    left -= 1

            drain(1 if rank == 3 else 2)
            broadcast()
        """,
    ),
    Case(
        name="only rank 0 saves",
        rule="thread_started_by_some_ranks",
        ranks=2,
        culprits=[0],
        source="""
            checkpoints = new_group()
            for step in range(6):
                all_reduce()
                if rank == 0 and step == 4:
                    async_save(checkpoints).result()
        """,
    ),
    Case(
        name="the last stage saves before a barrier",
        rule="thread_started_by_some_ranks",
        ranks=3,
        culprits=[2],
        source="""
            checkpoints = new_group()

            def save():
                if rank == world_size - 1:
                    future = async_save(checkpoints)
                    future.result()
                barrier()

            save()
        """,
    ),
    Case(
        name="all ranks but one save",
        rule="thread_started_by_some_ranks",
        ranks=4,
        culprits=[1, 2, 3],
        source="""
            checkpoints = new_group()
            all_reduce()
            if rank != 0:
                async_save(checkpoints).result()
            broadcast()
        """,
    ),
    Case(
        name="one rank goes round a call at the first step",
        rule="further_on_in_the_program",
        ranks=3,
        culprits=[2],
        source="""
            experts = new_group()
            has_tokens = rank != 2
            if has_tokens:
                all_gather(experts)
            all_reduce()
        """,
    ),
    Case(
        name="one of two is an iteration ahead",
        rule="further_on_in_the_program",
        ranks=2,
        culprits=[0],
        source="""
            data = new_group()
            for step in range(5):
                broadcast()
                is_bad = rank == 0 and step == 1
                if is_bad:
                    continue
                all_reduce(data)
        """,
    ),
    Case(
        name="the rank that is behind has added a call",
        rule="further_on_in_the_program",
        ranks=2,
        culprits=[1],
        source="""
            metrics = new_group()
            for step in range(9):
                is_best = rank == 1 and step == 5
                if is_best:
                    all_gather(metrics)
                all_reduce()
        """,
    ),
    Case(
        name="most ranks skip a usual call",
        rule="missed_usual_call",
        near_miss_of=["missed_usual_call_on_gpu", "further_on_in_the_program"],
        ranks=3,
        culprits=[0, 1],
        source="""
            data = new_group()
            for step in range(9):
                is_empty = rank < 2 and step == 5
                if not is_empty:
                    all_reduce(data)
                barrier()
        """,
    ),
    Case(
        name="a rank puts off a usual call",
        rule="missed_usual_call",
        near_miss_of=["missed_usual_call_on_gpu"],
        ranks=2,
        culprits=[1],
        backend="nccl",
        source="""
            first = new_group()
            second = new_group()
            for step in range(9):
                all_gather()
                order = [second, first] if rank == 1 and step == 5 else [first, second]
                for group in order:
                    if group == first:
                        all_reduce(group)
                    else:
                        broadcast(group)
                loss.item()
        """,
    ),
    Case(
        name="a usual send is left out",
        rule="missed_usual_call",
        ranks=2,
        culprits=[0],
        source="""
            for step in range(9):
                is_short = step == 6
                if rank == 1:
                    recv(0)
                elif not is_short:
                    send(1)
                barrier()
        """,
    ),
    Case(
        name="a rank skips the call of the last iteration",
        rule="further_on_in_the_program",
        near_miss_of=["left_the_loop"],
        ranks=3,
        culprits=[1],
        source="""
            data = new_group()
            for step in range(3):
                is_empty = rank == 1 and step == 2
                if is_empty:
                    continue
                all_reduce(data)
            barrier()
        """,
    ),
    Case(
        name="one of a pair takes the other order",
        rule="other_groups_made_the_call",
        near_miss_of=["further_on_in_the_program"],
        ranks=4,
        culprits=[1],
        source="""
            tensor = [new_group(0, 1), new_group(2, 3)][rank // 2]
            if rank != 1:
                all_gather(tensor)
                all_reduce()
            else:
                all_reduce()
                all_gather(tensor)
        """,
    ),
    Case(
        name="most of one replica take the other order",
        rule="other_groups_made_the_call",
        ranks=6,
        culprits=[3, 4],
        source="""
            replica = [new_group(0, 1, 2), new_group(3, 4, 5)][rank // 3]

            def forward():
                all_gather(replica)
                barrier()

            def forward_from_cache():
                barrier()
                all_gather(replica)

            run = forward_from_cache if rank in (3, 4) else forward
            run()
        """,
    ),
    Case(
        name="one host of eight queues its gradients first",
        rule="other_groups_made_the_call",
        ranks=8,
        culprits=[6],
        backend="nccl",
        source="""
            tensor = [new_group(first, first + 1) for first in (0, 2, 4, 6)][rank // 2]
            for step in range(3):
                is_overlapping = rank == 6 and step == 1
                if is_overlapping:
                    all_reduce()
                    reduce_scatter(tensor)
                else:
                    reduce_scatter(tensor)
                    all_reduce()
                loss.item()
        """,
    ),
    Case(
        name="the order changes before it is a pattern",
        rule="fewer_ranks_in_the_call",
        near_miss_of=["missed_usual_call"],
        ranks=3,
        culprits=[2],
        source="""
            data = new_group()
            for step in range(5):
                is_swapped = rank == 2 and step == 2
                for group in [None, data] if is_swapped else [data, None]:
                    all_gather(group)
                broadcast()
        """,
    ),
    Case(
        name="one of three takes the other order",
        rule="fewer_ranks_in_the_call",
        near_miss_of=["other_groups_made_the_call"],
        ranks=3,
        culprits=[0],
        source="""
            metrics = new_group()
            if rank == 0:
                all_gather(metrics)
                all_reduce()
            else:
                all_reduce()
                all_gather(metrics)
        """,
    ),
    Case(
        name="one line goes through the groups in another order",
        rule="fewer_ranks_in_the_call",
        ranks=5,
        culprits=[1, 3],
        source="""
            groups = [new_group(), new_group()]
            for group in sorted(groups, reverse=rank % 2 == 1):
                all_reduce(group)
        """,
    ),
    Case(
        name="one host queues two calls the other way round",
        rule="fewer_ranks_in_the_call",
        near_miss_of=["queued_past_the_call"],
        ranks=4,
        culprits=[3],
        backend="nccl",
        source="""
            weights = new_group()
            gradients = new_group()
            is_prefetching = rank == 3
            if is_prefetching:
                all_gather(weights)
                reduce_scatter(gradients)
            else:
                reduce_scatter(gradients)
                all_gather(weights)
            all_reduce()
            loss.item()
        """,
    ),
    Case(
        name="only the stage with the loss evaluates",
        rule="framework_call_on_some_ranks",
        ranks=2,
        culprits=[1],
        source="""
            schedule.step()
            if rank == world_size - 1:
                schedule.eval()
            barrier()
        """,
    ),
    Case(
        name="the last stage leaves out a step",
        rule="framework_call_on_some_ranks",
        ranks=3,
        culprits=[2],
        source="""
            has_labels = rank != 2
            if has_labels:
                schedule.step()
            all_reduce()
        """,
    ),
    Case(
        name="the first stage makes a step to warm up",
        rule="framework_call_on_some_ranks",
        ranks=4,
        culprits=[0],
        source="""
            for step in range(3):
                schedule.step()
                needs_warming = rank == 0 and step == 1
                if needs_warming:
                    schedule.step()
                all_gather()
        """,
    ),
    Case(
        name="the sender has nothing to send",
        rule="left_a_peer_waiting",
        near_miss_of=["framework_call_on_some_ranks"],
        ranks=2,
        culprits=[0],
        source="""
            has_data = False
            if rank == 0 and has_data:
                send(1)
            if rank == 1:
                recv(0)
            barrier()
        """,
    ),
    Case(
        name="the collector forgets a worker",
        rule="left_a_peer_waiting",
        ranks=4,
        culprits=[0],
        source="""
            if rank == 0:
                for worker in range(1, world_size - 1):
                    recv(worker)
            else:
                send(0)
            all_reduce()
        """,
    ),
    Case(
        name="the middle of a chain passes nothing on",
        rule="left_a_peer_waiting",
        ranks=3,
        culprits=[1],
        source="""
            def pass_on(is_filtered):
                if rank > 0:
                    recv(rank - 1)
                if rank < world_size - 1 and not is_filtered:
                    send(rank + 1)

            for step in range(3):
                pass_on(is_filtered=rank == 1 and step == 1)
                all_gather()
        """,
    ),
    Case(
        name="two ranks take two groups in opposite orders",
        rule="whole_cycle",
        near_miss_of=["fewer_ranks_in_the_call"],
        ranks=2,
        culprits=[0, 1],
        source="""
            groups = [new_group(), new_group()]
            barrier(groups[rank])
            barrier(groups[1 - rank])
        """,
    ),
    Case(
        name="every rank of a ring receives first",
        rule="whole_cycle",
        near_miss_of=["left_a_peer_waiting"],
        ranks=4,
        culprits=[0, 1, 2, 3],
        source="""
            recv((rank - 1) % world_size)
            send((rank + 1) % world_size)
        """,
    ),
    Case(
        name="three pairs each begin with the next",
        rule="whole_cycle",
        ranks=3,
        culprits=[0, 1, 2],
        backend="nccl",
        source="""
            pairs = [new_group(0, 1), new_group(1, 2), new_group(0, 2)]
            all_reduce(pairs[rank])
            all_reduce(pairs[rank - 1])
            loss.item()
        """,
    ),
    Case(
        name="each of two may have been meant to send",
        rule="whole_cycle",
        near_miss_of=["left_a_peer_waiting"],
        ranks=2,
        culprits=[0, 1],
        source="""
            expects_more = rank == 1
            if expects_more:
                recv(0)
            barrier()
        """,
    ),
    Case(
        name="a peer may have gone round the collective, in a loop with no counter",
        rule="whole_cycle",
        near_miss_of=["left_a_peer_waiting"],
        ranks=2,
        culprits=[0, 1],
        source="""
            left = 2
            while left:
                has_gradients = rank == 0 or left == 2
                if has_gradients:
                    all_reduce()
                if rank == 0:
                    send(1)
                else:
                    recv(0)
                left -= 1
        """,
    ),
    Case(
        name="one rank has nothing new to save",
        rule="fewer_ranks_in_the_call",
        near_miss_of=["thread_started_by_some_ranks"],
        ranks=3,
        culprits=[1],
        source="""
            checkpoints = new_group()
            has_changed = rank != 1
            if has_changed:
                async_save(checkpoints).result()
            barrier()
        """,
    ),
]

"""Files to and from GPU shards, and batches that are read ahead into GPU memory."""

import collections

import gpu_kits
import numpy as np
import pytest
from gpu_kits import rows

import nearwire as nw


@pytest.mark.parametrize("kit", gpu_kits.ALL)
def test_a_file_loads_onto_gpus_and_is_saved_from_them(launch, kit):
    def body(rank, kit):
        whole, file, copy = rows(0, 41), rank.directory / "x.npy", rank.directory / "copy.npy"
        if not kit.is_real:
            nw._files.common.PIECE_BYTES = nw._files.saving.PIECE_BYTES = 700
        if rank.rank == 0:
            np.save(file, whole)
        rank.barrier()
        with rank.store() as store:
            x = store.load("x", [file, whole[::-1], file], device=kit.device)
            expected = np.concatenate([whole, whole[::-1], whole])
            assert kit.is_on_gpu(x.local)
            np.testing.assert_array_equal(kit.get(x[:]), expected)
            x.save(copy)
        np.testing.assert_array_equal(np.load(copy), expected)

    gpu_kits.run(launch, body, 2, kit)


@pytest.mark.parametrize("kit", gpu_kits.EMULATED)
def test_a_dropped_batch_is_not_overwritten_while_its_stream_may_read_it(launch, kit):
    def body(rank, kit):
        whole, stream = rows(0), kit.driver.stream(kit.ordinal)
        wanted = [[row] for row in range(9)]
        with rank.store() as store:
            x = store.add("x", whole)
            ahead, start = collections.deque(maxlen=3), x._start
            x._start = lambda *arguments: ahead.append(start(*arguments)) or ahead[-1]
            batches = x.batches(wanted, 3, device=kit.device, stream=kit.argument(stream))
            first = next(batches)
            for pending in ahead:
                pending.wait()
            # The address alone, as a kernel that has been queued holds it.
            address, seen = first._memory.address, np.zeros_like(whole[0])
            with stream.held():
                kit.driver._copy(stream.handle, kit.ordinal, seen.ctypes.data, address, seen.nbytes)
                del first
                later = [next(batches) for _ in range(3)]
                for pending in ahead:
                    gpu_kits.give_a_chance(pending)
            stream.synchronize()
            np.testing.assert_array_equal(seen, whole[0])
            rest = [kit.get(batch) for batch in (*later, *batches)]
            np.testing.assert_array_equal(np.concatenate(rest), whole[1:9])

    gpu_kits.run(launch, body, 1, kit)

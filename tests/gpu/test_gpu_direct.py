"""What the emulated drivers and the strict layer count: which path ran, and what it cost."""

import gc
import json
import threading
from pathlib import Path
from unittest import mock

import gpu_kits
import numpy as np
import pytest
from gpu_kits import all_rows, rows

import nearwire as nw
from emulators import cxi, gpu
from harness import TransferPath, linux
from topology.sysfs_tree import expand

each_vendor = pytest.mark.parametrize("kit", gpu_kits.EMULATED)
BATCH = np.random.default_rng(0).permutation(400)[:128]
BATCH_BYTES = 128 * 24 * 4
GPUS = "NEARWIRE_EMULATOR_GPUS"


def on(*names):
    return pytest.mark.parametrize("path", names, indirect=True)


def hidden_from_each_other(rank):
    return {GPUS: f"0000:{rank + 1:02x}:00.0"}


def moves(calls):
    return calls["launch"] + calls["copy"] + calls["copy_batch"]


def through_host(calls):
    return calls["bytes_device_to_host"] + calls["bytes_host_to_device"]


@each_vendor
@on("local", "cxi", "verbs")
def test_a_warm_batch_takes_few_calls_and_neither_stages_nor_registers(launch, kit, path):
    def body(rank, kit):
        is_local = path.name == "local"
        with rank.store(require_direct=True) as store:
            on_gpu = store.add("gpu", kit.put(rows(rank.rank, 200)))
            on_host = store.add("host", rows(rank.rank, 200))
            assert on_gpu.path_to(1 - rank.rank).method == ("ipc" if is_local else "one-sided")
            assert not on_gpu.path_to(1 - rank.rank).staged
            for x in (on_gpu, on_host):
                out = kit.put(np.zeros((128, 24), np.int32))
                x.read(BATCH[::-1], out=out)
                registered = 0 if is_local else cxi.counters()["registrations"]
                with kit.driver.counting() as calls:
                    x.read(BATCH, out=out)
                np.testing.assert_array_equal(kit.get(out), all_rows(2, 200)[BATCH])
                assert is_local or cxi.counters()["registrations"] == registered
                slow = ["synchronize_device", "allocate", "free", "pin", "open_ipc", "load_kernel"]
                assert [name for name in [*slow, "bytes_pageable"] if calls[name]] == []
                assert 1 <= moves(calls) <= 2
                own_bytes = np.count_nonzero(rank.rank == BATCH // 200) * 24 * 4
                from_host = BATCH_BYTES if is_local else own_bytes
                assert through_host(calls) == (from_host if x is on_host else 0)
            assert not any(paths.staged for paths in store.paths())
        del on_gpu, on_host, x, out
        gc.collect()
        left = ["live_pins", "live_mappings", "live_allocations"]
        assert [name for name in left if kit.driver.count(name)] == []

    gpu_kits.run(launch, body, 2, kit, path=path)


@pytest.mark.parametrize("kit", ["cuda", "hip", "torch on cuda"])
def test_new_results_in_a_loop_are_neither_allocated_nor_freed(launch, kit):
    def body(rank, kit):
        with rank.store() as store:
            x = store.add("x", kit.put(rows(0, 400)))
            ragged = store.add_ragged("ragged", kit.put(rows(0, 400)), np.arange(401))
            for _ in range(3):
                with kit.driver.counting() as calls:
                    # Both are held at once, or whether they share a buffer would be a race.
                    found = [kit.get(each) for each in (x[BATCH], ragged[BATCH][0])]
                np.testing.assert_array_equal(found, [rows(0, 400)[BATCH]] * 2)
                kit.driver.default_stream().synchronize()
            assert (calls["allocate"], calls["free"], moves(calls)) == (0, 0, 2)

    gpu_kits.run(launch, body, 1, kit)


@pytest.mark.parametrize("kit", [*gpu_kits.EMULATED, "torch on cuda"])
def test_a_gpu_whose_kernel_is_wrong_takes_a_batched_copy_and_says_so(launch, kit):
    def body(rank, kit):
        with kit.driver.setting("kernel_is_wrong"), rank.store() as store:
            x = store.add("x", kit.put(rows(0, 400)))
            with kit.driver.counting() as calls:
                np.testing.assert_array_equal(kit.get(x[BATCH]), rows(0, 400)[BATCH])
            assert "kernel is unusable" in x.path_to(0).reason
            assert calls["launch"] == 0
            assert moves(calls) == 1 or kit.driver.vendor == "level_zero"

    gpu_kits.run(launch, body, 1, kit)


@pytest.mark.parametrize("kit", ["cuda", "hip"])
def test_a_read_within_the_node_joins_its_stream_without_waiting_for_it(launch, kit):
    def body(rank, kit):
        with rank.store() as store:
            x = store.add("x", kit.put(rows(rank.rank)))
            out = kit.put(np.zeros((2, 24), np.int32))
            with kit.written_late(out, 7) as stream:
                x.read([70, 3], out=out, stream=stream)
                assert not out.peek().any()
            np.testing.assert_array_equal(kit.get(out), all_rows(2)[[70, 3]])

    gpu_kits.run(launch, body, 2, kit)


@pytest.mark.parametrize("kit", ["cuda", "hip"])
@on("cxi")
def test_a_stream_that_stays_busy_times_out_and_nothing_lands_later(launch, kit, path):
    def body(rank, kit):
        source, out = kit.put(rows(0)), kit.put(np.zeros(4, np.int32))
        with nw.Engine(provider="cxi") as there, nw.Engine(provider="cxi", timeout=3) as here:
            served, region = there.register(source), here.register(out)
            with kit.written_late(out, 7) as stream, pytest.raises(nw.Timeout, match="stream"):
                here.read(region, served.descriptor(), [(0, 0, 16)], stream).wait()
            assert cxi.counters()["reads"] == 0
        assert kit.get(out).tolist() == [7] * 4

    gpu_kits.run(launch, body, 1, kit, path=path)


@pytest.mark.parametrize("failures", [0, 1])
@pytest.mark.parametrize("kit", ["cuda", "hip"])
def test_a_copy_that_timed_out_cannot_overwrite_a_later_read_on_the_host(launch, kit, failures):
    """Also if the driver failed after it had taken the copy."""

    def body(rank, kit):
        shard, out = kit.put(rows(0)), np.zeros((2, 24), np.int32)
        with rank.store(timeout=3) as store, nw.pin(out):
            on_gpu, on_host = store.add("gpu", shard), store.add("host", rows(1))
            on_gpu.read([0, 2], out=out)
            # No stream to follow, so the copy is the first thing that stalls.
            with mock.patch.object(nw._devices, "order", return_value=None):
                with kit.driver.setting("paused"):
                    cause = "EventRecord" if failures else "has not finished a copy"
                    with (
                        kit.driver.failing("record_event", times=failures),
                        pytest.raises(nw.Error if failures else nw.Timeout, match=cause),
                    ):
                        on_gpu.read([5, 1], out=out)
                    with pytest.raises(nw.Error, match="still in flight"):
                        on_host.read([3, 4], out=out)
                on_gpu.read([0, 2], out=np.empty_like(out))
            np.testing.assert_array_equal(on_host.read([3, 4], out=out), rows(1)[[3, 4]])

    gpu_kits.run(launch, body, 1, kit)


@pytest.mark.parametrize("kit", ["cuda", "hip"])
def test_add_write_and_barrier_follow_the_producers_own_stream(launch, kit):
    def body(rank, kit):
        def produced_during(call, tensor, value):
            """The stream is let go from another thread, once `call` has asked how far it is."""
            tensor.stream = stream = kit.driver.stream()
            held, has_returned = stream.held(), threading.Event()
            held.__enter__()
            stream.write(tensor, value)
            asked = kit.driver.count("query_event") + 500

            def let_go():
                while kit.driver.count("query_event") < asked and not has_returned.wait(0.002):
                    pass
                was_early.append(has_returned.is_set())
                held.__exit__(None, None, None)

            was_early, thread = [], threading.Thread(target=let_go)
            thread.start()
            result = call()
            has_returned.set()
            thread.join()
            assert was_early == [False]
            return result

        with rank.store() as store:
            tensor = kit.put(np.zeros((2, 3), np.int32))
            lent = store.add("lent", tensor, copy=False)
            x = produced_during(lambda: store.add("x", tensor), tensor, 1)
            assert np.asarray(x).tolist() == [[1] * 3] * 2
            produced_during(lambda: x.write([0, 1], tensor), tensor, 2)
            assert np.asarray(x).tolist() == [[2] * 3] * 2
            produced_during(store.barrier, tensor, 3)
            assert np.asarray(lent).tolist() == [[3] * 3] * 2

    gpu_kits.run(launch, body, 1, kit)


@each_vendor
@on("verbs")
def test_memory_that_is_freed_and_allocated_again_is_registered_again(launch, kit, path):
    def body(rank, kit):
        with rank.store() as store:
            x, wanted = store.add("x", rows(rank.rank)), [79 * (1 - rank.rank)]
            x.read(wanted, out=(first := kit.put(np.zeros((1, 24), np.int32))))
            address, before = first.address, cxi.counters()
            del first
            second = kit.put(np.zeros((1, 24), np.int32))
            assert second.address == address
            x.read(wanted, out=second)
            after = cxi.counters()
            assert after["device_registrations"] == before["device_registrations"] + 1
            assert after["live_regions"] == before["live_regions"]
            np.testing.assert_array_equal(kit.get(second), all_rows(2)[wanted])

    gpu_kits.run(launch, body, 2, kit, path=path)


@pytest.mark.parametrize("kind", ["expandable", "managed"])
@on("cxi")
def test_a_destination_that_no_nic_reaches_is_filled_without_the_host(launch, kind, path):
    def body(rank, kit):
        with rank.store(require_direct=True) as store:
            x = store.add("x", kit.put(rows(rank.rank, 200)))
            out = kit.put(np.zeros((128, 24), np.int32), kind=kind)
            with kit.driver.counting() as calls:
                x.read(BATCH, out=out)
            assert through_host(calls) == 0
            np.testing.assert_array_equal(np.array(out.peek()), all_rows(2, 200)[BATCH])

    gpu_kits.run(launch, body, 2, "cuda", path=path)


@pytest.mark.parametrize(
    ("kit", "case", "cause"),
    [
        ("cuda", "tcp", "tcp cannot reach GPU memory"),
        ("hip", "no FI_HMEM", "does not offer GPU memory"),
        ("level_zero", "hidden", "hides other GPUs"),
        ("cuda", "hidden", "hides other GPUs"),
        ("cuda", "expandable", "expandable segments"),
    ],
)
def test_staging_is_shown_warned_of_once_and_refused_on_request(launch, kit, case, cause):
    def body(rank, kit):
        kind, other = "expandable" if case == "expandable" else "plain", 1 - rank.rank
        kit.ordinal, kit.device = 0, kit.driver.device(0)
        with rank.store() as store:
            x = store.add("x", kit.put(rows(rank.rank), kind=kind), copy=False)
            for _ in range(2):
                np.testing.assert_array_equal(kit.get(x[:]), all_rows(2))
            path = x.path_to(other)
            assert (path.staged, path.method) == (True, "request") and cause in path.reason
            (paths,) = [paths for paths in store.paths() if other in paths.ranks]
            assert paths.staged and cause in paths.reason
            assert store.stats().staged_bytes == 2 * rows(0).nbytes
        with rank.store(require_direct=True) as store:
            x = store.add("x", kit.put(rows(rank.rank), kind=kind), copy=False)
            out = kit.put(np.zeros((80, 24), np.int32))
            with pytest.raises(nw.Error, match=f"{cause}.*require_direct"):
                x.read(slice(None), out=out)
            assert not kit.get(out).any()
            np.testing.assert_array_equal(kit.get(x[40 * rank.rank]), rows(rank.rank)[0])

    options = {
        "tcp": lambda: {"path": TransferPath.named("tcp")},
        "no FI_HMEM": lambda: {"path": TransferPath.strict(hmem=False)},
        "hidden": lambda: {"env": hidden_from_each_other},
        "expandable": dict,
    }[case]()
    gpu.build(kit)
    job = launch.start(lambda rank: body(rank, gpu_kits.open_kit(kit)), 2, **options)
    job.wait()
    assert [job.output(rank).count("is staged through the host") for rank in range(2)] == [1, 1]


@on("cxi")
def test_a_neighbour_whose_gpu_is_hidden_is_reached_through_the_nic(launch, path):
    def body(rank):
        kit = gpu_kits.open_kit("cuda")
        with nw.Engine(require_direct=True) as engine:
            served, out = engine.register(kit.put(rows(rank.rank))), kit.put(np.zeros(24, np.int32))
            theirs = rank.allgather(served.descriptor())[1 - rank.rank]
            engine.read(engine.register(out), theirs, [(0, 0, 96)]).wait()
            np.testing.assert_array_equal(kit.get(out), rows(1 - rank.rank)[0])
            assert (engine.path_to(theirs).method, cxi.counters()["reads"]) == ("one-sided", 1)
            rank.barrier()

    launch(body, 2, path=path, env=hidden_from_each_other)


def test_a_withdrawn_region_is_not_written_through_its_old_mapping(launch):
    def body(rank, kit):
        with nw.Engine() as engine:
            buffer = kit.put(np.full(2, rank.rank, np.int32))
            region = engine.register(buffer, writable=True)
            theirs = rank.allgather(region.descriptor())[0]
            if rank.rank == 0:
                rank.wait_for("mapped")
                region.close()
            else:
                engine.write(region, theirs, [(0, 0, 4)]).wait()
                assert engine.path_to(theirs).method == "ipc"
                rank.post("mapped")
            rank.barrier()
            if rank.rank == 1:
                with pytest.raises(nw.Error, match="withdrawn"):
                    engine.write(region, theirs, [(0, 4, 4)]).wait()
            rank.barrier()
            return kit.get(buffer).tolist()

    assert gpu_kits.run(launch, body, 2, "cuda")[0] == [1, 0]


@on("local", "cxi")
def test_a_rank_that_uses_only_host_memory_starts_no_gpu(launch, path):
    def body(rank, kit):
        with rank.store() as store:
            x = store.add("x", kit.put(rows(1)) if rank.rank else rows(0))
            np.testing.assert_array_equal(np.asarray(x), all_rows(2))
            x.path_to(1), store.paths(), store.barrier()
        return kit.driver.count("started")

    assert gpu_kits.run(launch, body, 2, "cuda", path=path) == [0, 1]


@each_vendor
def test_without_peer_memory_nics_are_given_dmabufs(launch, kit):
    if "FI_MR_DMABUF" not in (cxi.headers() / "rdma/fabric.h").read_text():
        pytest.skip("needs libfabric 1.20")

    def body(rank, kit):
        with rank.store(require_direct=True) as store:
            x = store.add("x", kit.put(rows(rank.rank, 400))[200:], copy=False)
            expected = np.concatenate([rows(each, 400)[200:] for each in range(2)])
            # On a thread of ours, which starts without a context.
            np.testing.assert_array_equal(kit.get(x.read_async(BATCH).wait()), expected[BATCH])
        assert kit.driver.count("export_dmabuf") == cxi.counters()["device_registrations"] == 2

    gpu_kits.run(launch, body, 2, kit, path=TransferPath.strict("verbs", peer_memory=False))


def test_each_gpus_rows_go_through_the_nic_nearest_to_it(launch, tmp_path):
    snapshot = Path(__file__).parents[2] / "fixtures/frontier.json"
    if not snapshot.exists():
        pytest.skip("fixtures/ is only in a checkout")
    root = expand(json.loads(snapshot.read_text()), tmp_path)
    nics = [f"0000:{bus}:00.0" for bus in ("c5", "cd", "d5", "dd")]

    def body(rank):
        try:
            linux.show_as_sys(root / "sys")
        except OSError as error:
            pytest.skip(f"cannot make a mount namespace: {error}")
        driver, used = gpu.load("hip"), []
        with rank.store(nics=["cxi0", "cxi1", "cxi2", "cxi3"]) as store:
            x, theirs = store.add("x", rows(rank.rank)), np.arange(0, 40, 2) + 40 * (1 - rank.rank)
            for ordinal in range(2):
                cxi.reset()
                found = driver.download(x.read(theirs, device=driver.device(ordinal)))
                np.testing.assert_array_equal(found, all_rows(2)[theirs])
                used.append(cxi.counters()["bytes"])
        return used

    gpu.build("hip")
    options = {"path": TransferPath.strict(nics=nics), "env": {GPUS: "0000:d6:00.0,0000:c9:00.0"}}
    assert launch(body, 2, **options) == [[[0, 0, 1920, 0], [0, 1920, 0, 0]]] * 2


@each_vendor
def test_pins_are_counted_and_all_or_nothing(launch, kit):
    def body(rank, kit):
        first, second = np.zeros(1 << 16, np.uint8), np.zeros(1 << 16, np.uint8)
        with kit.driver.failing("pin", after=1), pytest.raises(nw.Error):
            nw.pin(first, second, device=kit.device)
        assert kit.driver.count("live_pins") == 0
        with nw.pin(first, device=kit.device):
            with nw.pin(first[100:], first, second, device=kit.device):
                assert kit.driver.count("live_pins") == 2
            assert kit.driver.count("live_pins") == 1
        assert kit.driver.count("live_pins") == 0

    gpu_kits.run(launch, body, 1, kit)

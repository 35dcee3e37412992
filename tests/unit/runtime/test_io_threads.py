"""The threads that stream tensors, and their buffers."""

import threading

import pytest
import torch

from model_bridges.runtime import io_threads


def test_items_run_at_once_and_their_results_keep_their_order():
    both_running = threading.Barrier(2, timeout=60)

    def square(number):
        if number < 2:
            both_running.wait()
        return number**2

    assert io_threads.run_each(square, range(50)) == [number**2 for number in range(50)]


def test_the_earliest_items_error_is_raised_after_all_threads_have_ended():
    later_failed = threading.Event()
    threads = set()

    def fail(number):
        threads.add(threading.current_thread())
        if number == 0:
            later_failed.wait(60)
            raise KeyError(number)
        later_failed.set()
        raise OSError(number)

    with pytest.raises(KeyError):
        io_threads.run_each(fail, range(1000))
    assert not any(thread.is_alive() for thread in threads)


def test_a_buffer_is_reused_only_once_its_last_view_is_gone():
    def addresses(_):
        view = io_threads.empty((4, 8), torch.bfloat16)[0].view(torch.uint8).numpy()
        first = view.ctypes.data
        while_viewed = io_threads.empty((3,), torch.float32)
        del view
        return first, while_viewed.data_ptr(), io_threads.empty((100,), torch.float32).data_ptr()

    ((first, while_viewed, afterwards),) = io_threads.run_each(addresses, [0])
    assert while_viewed != first
    assert afterwards == first


@pytest.mark.parametrize("elements", [0, 5, io_threads.BUFFER_BYTES // 4 + 1])
def test_a_tensors_storage_holds_nothing_else(elements):
    (tensor,) = io_threads.run_each(lambda size: io_threads.empty((size,), torch.float32), [elements])
    assert tensor.shape == (elements,)
    assert tensor.untyped_storage().nbytes() == 4 * elements

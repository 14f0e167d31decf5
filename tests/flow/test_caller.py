"""Other threads take on the GPU and the stream of the one that runs a flow."""

from concurrent.futures import ThreadPoolExecutor

from gds_store.memory.caller import Caller


def test_a_block_that_ends_on_another_thread_leaves_that_threads_stream_alone(cupy):
    block = Caller().adopted()
    with ThreadPoolExecutor(1) as other, cupy.cuda.Stream() as mine:
        other.submit(block.__enter__).result()
        block.__exit__(None, None, None)
        assert cupy.cuda.get_current_stream() is mine

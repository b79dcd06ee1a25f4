import os
import time

from slotrain.trainer.cli import terminal


def compile_kernels() -> None:
    """Fill the kernel cache for this type of processor, so that no later command compiles."""
    from slotrain._compiling import compiling_ahead
    from slotrain._native import cache
    from slotrain.trainer.runtime.warming import for_everything
    from slotrain.trainer.server.warming import warm_up_server

    began, warm_ups = time.time(), [*for_everything(), warm_up_server]
    cache.check_chosen_folder()
    with terminal.noting_compilation(), compiling_ahead(lambda: warm_ups):
        for warm_up in warm_ups:
            warm_up()
    files, seconds = list(cache.files_in_use), time.time() - began
    fresh = sum(file.stat().st_mtime > began for file in files)
    print(f"compiled {fresh} kernels in {seconds:.1f} s, and found {len(files) - fresh} cached")
    place = os.path.commonpath(files)
    terminal.show([f"the cache for {cache.processor()} processors is under {place}"])

"""Run a function on real gloo ranks. They are forked from a server that has done the slow imports once."""

import functools
import multiprocessing
import os
import pickle
import shutil
import socket
import tempfile
import time
import traceback
import warnings
import weakref
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def remember_composers_commit():
    """Composer lists its own files to find it, for every checkpoint. That is a tenth of a tiny run."""
    from composer.utils import collect_env

    collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)


def shorten_answers():
    """At full length, the answers take half of a tiny pruning run."""
    from composer_ext.evaluation import answers

    answers._ANSWER_TOKENS = 8


def _rank_main(function, arguments, environment, result, initialize, warning_filters):
    os.environ.clear()
    os.environ.update(environment)
    import torch
    from composer.core.engine import sigterm_handler  # noqa: F401  Installs Composer's signal handlers.
    from composer.utils import dist

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    if initialize:
        dist.initialize_dist(None, 60)
    warnings.resetwarnings()
    warnings.filters.extend(warning_filters)
    try:
        outcome, code = function(*arguments), 0
    except SystemExit as stop:
        outcome, code = None, stop.code
    except BaseException:
        outcome, code = traceback.format_exc(), 1
    result.write_bytes(pickle.dumps(outcome))
    os._exit(code)


class Ranks:
    def __init__(self, count, function, *arguments, initialize=True, gpu=False, threads=1):
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder)
        self._results = [Path(folder) / str(rank) for rank in range(count)]
        shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODE_RANK": "0"}
        shared.update(
            WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), OMP_NUM_THREADS=str(threads or os.cpu_count())
        )
        if not gpu:
            shared["CUDA_VISIBLE_DEVICES"] = ""
        self.processes = []
        for rank, result in enumerate(self._results):
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            given = (function, arguments, environment, result, initialize, warnings.filters)
            process = _CONTEXT.Process(target=_rank_main, args=given)
            process.start()
            self.processes.append(process)

    def wait(self, seconds=240):
        """Return each rank's exit code, and its result or traceback."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        return codes, [pickle.loads(path.read_bytes()) if path.exists() else None for path in self._results]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def on_ranks(count, function, *arguments, **options):
    """Return each rank's result, failing the test if any rank fails."""
    codes, results = Ranks(count, function, *arguments, **options).wait()
    assert codes == [0] * count, f"{codes}\n" + "\n".join(result for result in results if isinstance(result, str))
    return results


@functools.cache
def teach_gloo_to_average():
    """FSDP2 reduces with AVG. Gloo's all-reduce refuses that, and its reduce-scatter sums. Call this in a rank."""
    import torch.distributed as dist

    def averaging(collective):
        def call(*arguments, op=dist.ReduceOp.SUM, **options):
            if op != dist.ReduceOp.AVG:
                return collective(*arguments, op=op, **options)
            collective(*arguments, **options)
            (arguments[0] if arguments else options["output"]).div_(dist.get_world_size(options["group"]))

        return call

    dist.all_reduce, dist.reduce_scatter_tensor = averaging(dist.all_reduce), averaging(dist.reduce_scatter_tensor)


def in_folder(folder, function, *arguments):
    os.chdir(folder)
    return function(*arguments)

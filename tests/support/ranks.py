"""Two gloo processes on the loopback interface, which run the functions that they are sent."""

import contextlib
import datetime
import multiprocessing.connection
import os
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

RANKS = 2
_PATIENCE = 600  # Seconds, enough for a cold compilation on a busy machine.


def _serve(rank, path, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group(
        "gloo", store=dist.FileStore(path, RANKS), rank=rank, world_size=RANKS, timeout=timeout
    )
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            function(rank, *args)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Starts on first use, and again after a failure, which may have left the other rank waiting."""

    def __init__(self, new_directory):
        self.new_directory, self.processes, self.pipes = new_directory, [], []

    def _start(self):
        context, path = multiprocessing.get_context("spawn"), str(self.new_directory() / "store")
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, path, theirs)))
            self.processes[-1].start()
            theirs.close()

    def run(self, function, *args):
        """`function(rank, *args)` on every rank."""
        if not self.processes:
            self._start()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            for pipe in self.pipes:
                pipe.send((function, args))
            waiting = list(self.pipes)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, "a rank hangs"
                failure = ready[0].recv()
                assert failure is None, failure
                waiting.remove(ready[0])
            on_failure.pop_all()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

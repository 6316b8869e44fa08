"""A direct backend for the fake device, as NCCL is for CUDA. It never makes the host wait for the device.

Its modes are `sound`; `stuck`, in which nothing ever arrives; and `corrupt`, in which rank 1 gets wrong sums.
"""

import threading

import torch
import torch.distributed as dist

NAME = "fakeccl"
#: The size of each sum.
sums = []
aborted = threading.Event()


class DirectGroup(dist.ProcessGroup):
    def __init__(self, options, mode):
        super().__init__(options.group_rank, options.group_size)
        self._gloo = dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)
        self._name, self._mode = options.group_id, mode

    def getBackendName(self):
        return NAME

    def getGroupName(self):
        return self._name

    def setGroupName(self, name):
        self._name = name

    def allreduce(self, tensors, *options):
        if self._mode == "stuck":
            aborted.wait()
            raise RuntimeError("the communicator was aborted")
        sums.append(tensors[0].numel())
        work = self._gloo.allreduce(_values(tensors), *options)
        if self._mode == "corrupt" and self.rank() == 1:
            work.wait()
            _values(tensors)[0][-1] = 0
        return work

    def broadcast(self, tensors, *options):
        return self._gloo.broadcast(_values(tensors), *options)

    def send(self, tensors, *options):
        return self._gloo.send(_values(tensors), *options)

    def recv(self, tensors, *options):
        return self._gloo.recv(_values(tensors), *options)

    def abort(self):
        aborted.set()

    def shutdown(self):
        self._gloo = None


def _values(tensors):
    if any(type(tensor) is torch.Tensor for tensor in tensors):
        raise RuntimeError("No backend type associated with device type cpu")
    return [tensor.values_on_cpu for tensor in tensors]


def install(device, mode):
    dist.Backend.register_backend(NAME, lambda options, _: DirectGroup(options, mode), True, [device])
